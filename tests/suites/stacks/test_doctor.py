"""The checks of `tidelane doctor` that run other people's trainers."""

import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize("check", ["peft", "lightning"])  # The first is a Trainer script too.
def test_a_check_passes_its_rehearsal(live, stacks_python, check):
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    packages = subprocess.check_output([stacks_python, "-c", where], text=True).strip()
    command = [sys.executable, "-m", "tidelane", "doctor", "--json", f"--record={live.folder}"]
    env = live.env | {"PYTHONPATH": packages, "CUDA_VISIBLE_DEVICES": ""}

    done = subprocess.run([*command, f"--only={check}"], env=env, stdout=subprocess.PIPE)

    result = json.loads(done.stdout)[-1]
    assert (result["name"], result["status"]) == (check, "passed"), result["detail"]
