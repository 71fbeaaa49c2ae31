import re
import sys
from pathlib import Path

import pytest

from harness.live import Live, until

TRAINER = str(Path(__file__).parents[2] / "harness" / "trainer.py")
QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def pytest_collection_modifyitems(items):
    """Each rank takes seconds to import PyTorch, and far longer on a busy machine."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(480))


class Gym(Live):
    """Two nodes, a and b, of two emulated H100s each."""

    workdir = None

    def train(self, *options, python=(sys.executable,), env=None, **fields):
        fields = {"gpu": 2, "offload": "torch", "env": QUIET | (env or {}), **fields}
        if "nodes" in fields:
            python = (sys.executable, "-m", "torch.distributed.run")
        else:
            fields["selector"] = {"node": "a"}
        self.submit("train", [*python, TRAINER, *options], workdir=str(self.workdir), **fields)
        self.steps_on()

    def said(self, pattern):
        """What the ranks of the job have printed, on any node."""
        logs = self.home.glob(f"agents/*/tasks/{self.client.describe('train').id}-*/log")
        text = "".join(log.read_text() for log in logs) if self.is_placed else self.log("train")
        return re.findall(pattern, text, re.MULTILINE)

    @property
    def is_placed(self):
        return bool(self.client.describe("train").gpus)

    def steps(self):
        return {int(rank): int(step) for rank, step in self.said(r"^(\d+): step (\d+)$")}

    def steps_on(self, by=3):
        before = self.steps().get(0, 0)
        until(lambda: self.steps().get(0, 0) >= before + by, within=150)

    def push_aside(self, node="a", **fields):
        """Start a job that outranks the trainer and needs its GPUs."""
        fields = {"gpu": 2, "priority": 9, "selector": {"node": node}, **fields}
        self.submit("urgent", ["sleep", "600"], **fields)
        self.reaches("urgent", "running", within=90)

    def let_back(self):
        self.client.cancel("urgent")
        self.reaches("train", "running")

    def events(self, name="train"):
        return [event.event for event in self.client.describe(name).events]

    def finish(self):
        """Each rank's digests, of its run and of an undisturbed one."""
        (self.workdir / "finish").touch()
        self.reaches("train", "succeeded", within=120)
        return re.findall(r"digests (\w+) (\w+)", self.log("train"))


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    with Gym(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.up("H100:2").start("b", "agent", "--name=b", "--emulate-gpus=H100:2")
        yield cluster


@pytest.fixture
def gym(_cluster, tmp_path):
    _cluster.workdir = tmp_path
    yield _cluster
    for workload in _cluster.client.workloads():
        _cluster.client.cancel(workload.id)
    until(lambda: not _cluster.client.workloads(), within=90)
