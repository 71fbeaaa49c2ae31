import re
import sys
from contextlib import suppress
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

    workdir = job = None

    def train(self, *options, python=(sys.executable,), env=None, **fields):
        fields = {"gpu": 2, "offload": "torch", "env": QUIET | (env or {}), **fields}
        if "nodes" not in fields:
            fields["selector"] = {"node": "a"}
        run = [*python, TRAINER, *options]
        self.job = self.submit("train", run, workdir=str(self.workdir), **fields).id
        self.steps_on()
        self._hear_from(self.client.describe("train").gpus)

    def _hear_from(self, nodes):
        """A node reports in order, so once a later job has ended, the server knows of this one."""
        for job in [self.submit(f"on-{node}", ["true"], selector={"node": node}) for node in nodes]:
            self.reaches(job.id, "succeeded")

    def said(self, pattern):
        """What the ranks that are still there have printed, read where no report can lag."""
        text = ""
        for log in self.home.glob(f"agents/*/tasks/{self.job}-*/log"):
            with suppress(FileNotFoundError):
                text += log.read_text()
        return re.findall(pattern, text, re.MULTILINE)

    def logged(self, pattern, count=1):
        """The same from the server, for ranks that have ended."""

        def found():
            matches = re.findall(pattern, self.log("train"), re.MULTILINE)
            return len(matches) >= count and matches

        return until(found)

    def stages(self, name="train"):
        return [allocation.stage for allocation in self.client.describe(name).allocations]

    def steps(self):
        return {int(rank): int(step) for rank, step in self.said(r"^(\d+): step (\d+)$")}

    def steps_on(self, by=3):
        before = self.steps().get(0, 0)
        until(lambda: self.steps().get(0, 0) >= before + by, within=150)

    def push_aside(self, node="a", meanwhile=lambda: None, **fields):
        """Start a job that outranks the trainer and needs its GPUs."""
        fields = {"gpu": 2, "priority": 9, "selector": {"node": node}, **fields}
        self.submit("urgent", ["sleep", "600"], **fields)
        meanwhile()
        self.reaches("urgent", "running", within=90)

    def let_back(self):
        self.client.cancel("urgent")
        until(lambda: set(self.stages()) == {"running"}, within=90)

    def events(self, name="train"):
        return [event.event for event in self.client.describe(name).events]

    def finish(self, ranks=1):
        """Each rank's digests, of its run and of an undisturbed one."""
        (self.workdir / "finish").touch()
        self.reaches("train", "succeeded", within=120)
        return self.logged(r"digests (\w+) (\w+)", ranks)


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
