import os
import sys
from pathlib import Path

import pytest

from harness.live import Live
from harness.slurm_commands import LoginNode

TOOLS = Path(sys.prefix) / "slurm-tools"


@pytest.fixture(scope="session")
def _login(tmp_path_factory):
    if not (TOOLS / "installed.txt").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run testbeds/slurm-tools/install")
    with Live(tmp_path_factory.mktemp("tools")) as live:
        live.env["PATH"] = f"{TOOLS / 'bin'}:{live.env['PATH']}"
        live.up("H100:2", gateway=False)
        lab = {
            "type": "queue",
            "name": "lab",
            "slurm": {"partitions": ["train"], "accounts": ["cv"]},
        }
        live.client.apply([lab, {"type": "node", "name": "a", "cpu": 8, "memory": "16GiB"}])
        login = LoginNode(live)
        login.env |= {
            "WORKFLOWS": str(Path(__file__).with_name("workflows")),
            "PYTHONDONTWRITEBYTECODE": "",
            "XDG_CACHE_HOME": str(live.folder / "cache"),
        }
        yield login


@pytest.fixture
def login(_login):
    """A login node with the tools, before one node of two GPUs. `-p train -A cv` is a queue."""
    yield _login
    _login.clear()
