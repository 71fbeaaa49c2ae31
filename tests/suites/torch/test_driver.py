"""`offload: driver` from spec to system call, against doubles for NVML and for the driver."""

import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.cards import Cards
from harness.live import Live, until

PROGRAM = (
    "import ctypes, ledger, os, time; ctypes.CDLL('libcuda.so.1'); ledger.Context().allocate(300); "
    "print(os.getpid(), flush=True); time.sleep(600)"
)


@pytest.fixture(scope="module")
def _node(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("driver")) as live:
        source = Path(__file__).with_name("libcuda.c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", live.folder / "libcuda.so.1", source], check=True
        )
        env = {"LD_LIBRARY_PATH": str(live.folder), "FAKE_CUDA": str(live.folder)}
        live.cards = Cards(live.folder, {"mib": 1024})
        live.start("server", "server", "--port=0")
        live.start("a", "agent", "--name=a", env=env | live.cards.env)
        yield live


@pytest.fixture
def node(_node):
    _node.submit(
        "train", f"{sys.executable} -c {shlex.quote(PROGRAM)}; exit", gpu=1, offload="driver"
    )
    _node.pid = int(until(lambda: _node.log("train")))
    yield _node
    for name in ("calls", "fail", "hang"):
        (_node.folder / name).unlink(missing_ok=True)
    for workload in _node.client.workloads():
        _node.client.cancel(workload.id)
    until(lambda: not _node.client.workloads())


def eviction(node):
    events = until(
        lambda: [e for e in node.client.describe("train").events if e.event == "evicted"]
    )
    return events[0].reason


def test_only_cuda_processes_are_moved_and_a_restarted_agent_repeats_no_call(node):
    node.sleeper("urgent", gpu=1, priority=9)
    assert node.cards.held(0) == {}
    node.kill("a")
    node.start("a")
    node.client.cancel("urgent")

    assert node.reaches("train", "running").restarts == 0
    assert node.cards.held(0) == {node.pid: 820}
    calls = (node.folder / "calls").read_text().splitlines()
    assert calls == [f"{verb} {node.pid}" for verb in ("lock", "checkpoint", "restore", "unlock")]


def test_a_checkpoint_that_fails_falls_to_eviction_and_leaves_the_job_free_to_save(node):
    (node.folder / "fail").touch()

    node.sleeper("urgent", gpu=1, priority=9)

    assert "cuCheckpointProcessCheckpoint gave CUDA_ERROR_NOT_SUPPORTED" in eviction(node)
    assert (node.folder / "calls").read_text() == f"lock {node.pid}\nunlock {node.pid}\n"


def test_a_call_that_hangs_is_ended_at_the_services_deadline(node):
    (node.folder / "hang").touch()

    node.client.apply(
        [{"type": "service", "name": "chat", "run": "sleep 600", "gpu": 1, "deadline": "2s"}]
    )

    assert "still offloading after" in eviction(node)
    agent = psutil.Process(node.processes["a"].pid)
    until(lambda: len(agent.children()) == 1)  # The one that forks shims.
