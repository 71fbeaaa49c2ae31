"""docs/walkthroughs/one-gpu.md, as a reader without a GPU follows it."""

import re
import shutil
import subprocess

from harness.walkthrough import Walkthrough

WEIGH = """
import json, torch
from safetensors.torch import save_file
config = json.load(open("config.json")) | {"intermediate_size": 64}
json.dump(config, open("config.json", "w"))
save_file({"model.norm.weight": torch.ones(64)}, "model.safetensors")  # The rest are made anew.
"""


def test_vllm_and_a_fine_tune_share_one_gpu(live, stacks_python, stacks_env, tiny_model):
    model = shutil.copytree(tiny_model, live.folder / "tiny")
    subprocess.run([stacks_python, "-c", WEIGH], cwd=model, check=True)
    env = live.env | stacks_env | {"HOME": str(live.folder), "TMPDIR": str(live.folder)}
    substitutions = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": str(model),
        "tidelane up": "tidelane up --port=0",
    }

    with Walkthrough("one-gpu.md", live.folder, env, substitutions) as reader:
        reader.through("tidelane ps")
        gateway = re.search(r"127.0.0.1:\d+", live.client.describe("chat").url)[0]
        reader.substitute("127.0.0.1:7421", gateway)
        reader.through("tidelane describe chat")

        chat, finetune = map(live.client.describe, ("chat", "finetune"))
        assert [event.event for event in chat.events].count("started") == 1
        assert finetune.restarts == 0
        reader.finish()
