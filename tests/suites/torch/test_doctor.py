"""The checks of `tidelane doctor` that the bundle's suite does not rehearse, and the demo's."""

import json
import subprocess
import sys

import pytest
import torch

from harness.cards import Cards

ON_ONE_GPU = """
from tidelane.demo import scene
scene.demo_hardware = lambda: scene.DemoHardware(gpus=1, pytorch=True)
from tidelane.cli.main import main
main()
"""


def results_of(live, only, env):
    command = [sys.executable, "-m", "tidelane", "doctor", "--json", f"--record={live.folder}"]
    done = subprocess.run([*command, f"--only={only}"], env=live.env | env, stdout=subprocess.PIPE)
    return {result.pop("name"): result for result in json.loads(done.stdout)}


@pytest.mark.parametrize("check", ["bits", "compile", "amp", "ddp", "fsdp"])
def test_a_check_passes_its_rehearsal(live, check):
    result = results_of(live, check, {"CUDA_VISIBLE_DEVICES": ""})[check]

    assert result["status"] == "passed", result["detail"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a PyTorch that has no GPU")
def test_a_card_that_pytorch_cannot_use_fails_and_gets_no_figures_from_the_cpu(live):
    results = results_of(live, "pytorch,offload", Cards(live.folder, {}).env)

    assert [result["status"] for result in results.values()] == ["passed", "failed", "failed"]
    assert "CUDA" in results["offload"]["detail"]
    assert "GiB/s" not in results["offload"]["detail"]


def test_the_demo_pauses_and_offloads_on_a_single_gpu(live):
    command = [sys.executable, "-c", ON_ONE_GPU, "demo", "--seconds=15", "--json"]
    env = live.env | {"OMP_NUM_THREADS": "1"}

    figures = json.loads(subprocess.check_output(command, env=env))

    assert figures["offloads"] > 0
    assert figures["pauses"] > 0
    assert figures["evictions"] == figures["failed_requests"] == figures["lost_steps"] == 0
