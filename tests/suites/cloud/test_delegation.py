"""Cgroup v2 under real systemd: a user's manager, in namespaces whose root is a group of ours."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.live import until

BOOT = """
umount --recursive --lazy /sys/fs/cgroup
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /run
mkdir -p /run/systemd/system /run/manager
exec /lib/systemd/systemd --user --unit=idle.target
"""
START_JOB = """
import subprocess, sys
from tidelane.agent import cgroups
[group] = cgroups.plan(sys.argv[1], 500, 64)
cgroups.make({group: {}})
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
job = subprocess.Popen(["sleep", "170"], preexec_fn=lambda: cgroups.enter([group]), **quiet)
print(job.pid, group.removeprefix(cgroups.ROOT + "/"))
"""


class Manager:
    def __init__(self, root, process, env):
        self.root, self._process, self._env = root, process, env

    def run(self, *command):
        enter = ["nsenter", f"--target={self._process.pid}", "--mount", "--cgroup"]
        join = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.root / "caller"]
        return subprocess.check_output([*join, *enter, *command], env=self._env, text=True).strip()

    def start_job(self, name):
        pid, group = self.run(sys.executable, "-c", START_JOB, name).split()
        return psutil.Process(int(pid)), self.root / group


@pytest.fixture
def systemd(tmp_path):
    mount = next(each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
    (root := Path(mount.mountpoint, f"tidelane-test-{time.time_ns()}")).mkdir()
    (tmp_path / "idle.target").write_text("[Unit]\nDefaultDependencies=no\n")
    (tmp_path / "systemd-run").write_text('#!/bin/sh\nexec /usr/bin/systemd-run --user "$@"\n')
    (tmp_path / "systemd-run").chmod(0o755)
    env = {name: value for name, value in os.environ.items() if not name.startswith("DBUS")} | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "XDG_RUNTIME_DIR": "/run/manager",
        "SYSTEMD_UNIT_PATH": f"{tmp_path}:/run/manager/systemd/transient",
    }
    boot = f"echo $$ >{root}/cgroup.procs; exec unshare --mount --cgroup sh -ec {shlex.quote(BOOT)}"
    process = subprocess.Popen(["sh", "-ec", boot], env=env)
    try:
        until(Path(f"/proc/{process.pid}/root/run/manager/systemd/private").exists)
        (root / "caller").mkdir()
        yield Manager(root, process, env)
    finally:
        process.kill()
        process.wait()
        for folder, _, _ in os.walk(root, topdown=False):
            members = Path(folder, "cgroup.procs")
            for pid in members.read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), 9)
            until(lambda members=members: not members.read_text())
            os.rmdir(folder)


def test_jobs_are_in_a_scope_that_systemd_has_delegated_and_stay_there(systemd):
    first, group = systemd.start_job("one")
    systemd.run("systemctl", "--user", "daemon-reload")
    second, other = systemd.start_job("two")

    scope = group.parent
    assert other.parent == scope == systemd.root / "system.slice/tidelane-jobs.scope"
    shown = systemd.run("systemctl", "--user", "show", "-p", "Delegate,TasksMax", scope.name)
    assert set(shown.split()) == {"Delegate=yes", "TasksMax=infinity"}
    assert (scope / "cgroup.procs").read_text() == "", "it could not switch controllers on"
    assert (group / "cgroup.procs").read_text().split() == [str(first.pid)]
    assert (other / "cgroup.procs").read_text().split() == [str(second.pid)]


def test_the_scope_is_made_again_after_an_admin_has_stopped_it(systemd):
    _, group = systemd.start_job("one")
    systemd.run("systemctl", "--user", "stop", "tidelane-jobs.scope")
    until(lambda: not group.parent.exists())

    job, group = systemd.start_job("two")

    assert (group / "cgroup.procs").read_text().split() == [str(job.pid)]
