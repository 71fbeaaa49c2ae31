"""A real agent pauses processes in real version 2 cgroups, laid out as under systemd."""

import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

from harness.installation import Installation
from harness.live import Live, is_stopped, until


@pytest.fixture
def root():
    """A cgroup of the test's own, below the one that it runs in."""
    mount = next(m.mountpoint for m in psutil.disk_partitions(all=True) if m.fstype == "cgroup2")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    (root := Path(mount, own, f"tidelane-test-{uuid.uuid4().hex}")).mkdir()
    yield root
    for folder in (*sorted(root.glob("**/*.s*/"), reverse=True), root):
        if folder.is_dir():
            folder.rmdir()


@pytest.fixture
def start_in(root):
    started = []

    def start(pod, scope):
        name = f"kubepods-burstable-pod{pod['metadata']['uid'].replace('-', '_')}.slice"
        (cgroup := root / "kubepods.slice/kubepods-burstable.slice" / name / scope).mkdir(
            parents=True
        )
        started.append(process := subprocess.Popen(["sleep", "600"]))
        (cgroup / "cgroup.procs").write_text(str(process.pid))
        return process.pid

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_pods_containers_are_paused_and_nothing_else(kubernetes, tmp_path, root, start_in):
    with Live(tmp_path) as live:
        live.start("server", "server", "--port=0")
        with Installation(kubernetes, live, "unified") as site:
            site.add_node("unified-a", 2, flags=[f"--cgroups={root}"])
            trainer, other = site.create("trainer"), site.create("other")
            own = [start_in(trainer, f"cri-containerd-{number}.scope") for number in (1, 2)]
            spared = [start_in(trainer, "crio-conmon-1.scope"), start_in(other, "crio-3.scope")]
            site.running("trainer")
            job = live.reaches(f"{site.team}@unified/trainer", "running", 60)

            live.client.pause(job.id)

            until(lambda: all(map(is_stopped, own)))
            assert not any(map(is_stopped, spared))
            live.client.resume(job.id)
            until(lambda: not any(map(is_stopped, own)))
