"""The bundle, on a Python 3.12 that has PyTorch but neither pip nor NumPy, and with no network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tidelane.doctor.check import REHEARSED

ROOT = Path(__file__).parents[3]
PYTHON = ROOT / ".testbeds/bundle/bin/python"
OFFLINE = ["unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    if not PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run testbeds/bundle/install")
    path = tmp_path_factory.mktemp("bundle") / "tidelane-doctor.pyz"
    subprocess.run([sys.executable, ROOT / "deploy/gpu-bundle/build.py", path], check=True)
    return path


def offline(folder, *arguments):
    env = {"PATH": os.defpath + ":/usr/sbin:/sbin", "HOME": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = [*OFFLINE, PYTHON, *arguments]
    return subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, check=False)


def test_it_is_under_45_mib(bundle):
    assert bundle.stat().st_size < 45 * 2**20


def test_it_rehearses_with_nothing_but_python_and_pytorch(bundle, tmp_path):
    for module in ("pip", "ensurepip", "numpy", "tidelane"):
        assert "No module named" in offline(tmp_path, "-c", f"import {module}").stderr
    rehearsed = ["pytorch", "offload", "wake", "pause", "offload-vmm", "stop-offloaded", "demo"]
    only = ",".join(["install", *rehearsed, "nvml", "trainer"])

    done = offline(tmp_path, bundle, "--json", "--record=record", f"--only={only}")

    assert done.returncode == 0, done.stderr + (tmp_path / "record/doctor.log").read_text()
    results = {result["name"]: result for result in json.loads(done.stdout)}
    passed = {name for name, result in results.items() if result["status"] == "passed"}
    assert passed == {"install", *rehearsed}
    assert all(results[name]["detail"].startswith(REHEARSED) for name in rehearsed)
    assert all("Baseline" in results[name]["detail"] for name in ("offload", "wake", "pause"))
    assert "Beside offload: torch" in results["offload-vmm"]["detail"]
    assert "transformers is not installed" in results["trainer"]["detail"]
    assert "Nothing ran on a GPU" in done.stderr
    assert len((tmp_path / "record/results.jsonl").read_text().splitlines()) == len(results)
