import json
import os
import sys
from pathlib import Path

import pytest

from harness.live import Live, until

STACKS = Path(sys.prefix) / "stacks"
VLLM = Path(__file__).parents[3] / "examples/one-gpu/without-gpu/vllm"
SERVE = f"{VLLM} serve tiny --host 127.0.0.1 --port $PORT --enable-sleep-mode"
MODEL = {
    "config.json": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 4,
        "hidden_size": 64,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "max_position_embeddings": 512,
    },
    "tokenizer.json": {
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordLevel",
            "vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "tide": 3},
            "unk_token": "<unk>",
        },
    },
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    },
}


def pytest_collection_modifyitems(items):
    """These programs take many seconds to import, and far longer on a busy machine."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def stacks_python():
    """The Python that has vLLM and the trainers. Like a user's, it does not have Tidelane."""
    if not (STACKS / "installed.txt").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run testbeds/stacks/install")
    return str(STACKS / "bin" / "python")


@pytest.fixture(scope="session")
def stacks_env(stacks_python):
    """A workload's `env`: that Python and its launchers first, one thread, and no telemetry."""
    return {
        "PATH": f"{Path(stacks_python).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONDONTWRITEBYTECODE": "",  # They are installed without bytecode.
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "WANDB_MODE": "disabled",
    }


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a model that knows one word. It has no weights."""
    folder = tmp_path_factory.mktemp("tiny")
    for name, content in MODEL.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="session")
def card(tmp_path_factory, stacks_env, tiny_model):
    """One H100 and a vLLM service on 30GiB of it, which is started through a wrapper script."""
    with Live(tmp_path_factory.mktemp("vllm")) as live:
        (live.folder / "tiny").symlink_to(tiny_model)
        (live.folder / "serve.sh").write_text(SERVE)
        live.up("H100:1")
        live.client.apply([{"type": "node", "name": "a", "memory": "8GiB"}])
        live.url = live.serve(
            "chat",
            ready=0,
            run="sh serve.sh",
            workdir=str(live.folder),
            env=stacks_env | {"VLLM_CACHE_ROOT": str(live.folder / "cache")},
            gpu=0.5,
            gpu_memory="30GiB",
            offload="vllm",
            concurrency=32,
            models=["tiny"],
            model_aliases={"default": "tiny"},
        )
        until(lambda: (chat := live.client.describe("chat")).ready or chat.reason, within=600)
        assert not live.client.describe("chat").reason, live.log("chat")
        yield live
        for workload in live.client.workloads():
            live.client.cancel(workload.id)
