import os

import pytest

from harness.slurm import TUNED, Slurm, missing


@pytest.fixture(scope="session")
def _cluster():
    if reason := missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    # The short time-out is how long commands try a controller that is down.
    with Slurm(nodes=4, settings=(*TUNED, "KillWait=10", "MessageTimeout=5")) as cluster:
        yield cluster


@pytest.fixture
def slurm(_cluster):
    """Four nodes of eight H100s, each under a leaf switch of its own, with an empty queue."""
    yield _cluster
    _cluster.clear()


@pytest.fixture
def site(slurm, live):
    """A server whose host has Slurm's commands."""
    live.env |= slurm.env
    live.start("server", "server", "--port=0")
    return live
