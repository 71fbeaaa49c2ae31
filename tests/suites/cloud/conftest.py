import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness.accounts import open_account
from harness.accounts.ec2 import moto
from harness.live import until


@pytest.fixture(scope="session")
def emulate():
    """Starts `python -m ...` for the rest of the session, and waits for its TCP port."""
    started = []

    def start(*arguments, port=None):
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        )
        until(lambda: port is None or _listens(port), 90)

    yield start
    for process in started:
        process.kill()
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def ec2():
    """A client that goes straight to moto."""
    return moto()[1]


@pytest.fixture
def front(tmp_path):
    """EC2 as Tidelane reaches it. Name it before `live`, which copies the environment."""
    with open_account("ec2", tmp_path) as account:
        yield account


@pytest.fixture
def gce(tmp_path):
    """As `front`, for Compute Engine."""
    with open_account("gce", tmp_path) as account:
        yield account
