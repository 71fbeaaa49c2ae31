import os
import sys
from pathlib import Path

import pytest

STACKS = Path(sys.prefix) / "stacks"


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
