"""An agent whose state folder is a small tmpfs. Mounting one needs root."""

import itertools
import os
import subprocess
from contextlib import suppress

import pytest

from harness.live import until


@pytest.fixture
def disk(live):
    assert os.geteuid() == 0, "these tests need root"
    live.start("server", "server", "--port=0")
    (disk := live.home / "agents").mkdir()
    options = "size=24m,nr_inodes=100"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", disk], check=True)
    try:
        live.start("a", "agent", "--name=a", "--emulate-gpus=H100:2")
        yield disk
    finally:
        live.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def fill_blocks(disk):
    with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def fill_inodes(disk):
    with suppress(OSError):
        for number in itertools.count():
            (disk / f"inode-{number}").touch()


WAIT = "echo up; until [ -e go ]; do sleep 0.02; done"


def test_a_job_that_ends_on_a_full_disk_succeeds_once_with_its_last_lines(live, disk):
    live.submit("train", f"echo ran >> runs; {WAIT}; seq 2000", retries=1)
    until(lambda: live.log("train"))
    fill_blocks(disk)
    fill_inodes(disk)

    (live.folder / "go").touch()

    assert live.client.wait("train", timeout=30).state == "succeeded"
    assert (live.folder / "runs").read_text() == "ran\n"
    assert live.log("train").split() == ["up", *map(str, range(1, 2001))]


def test_output_waits_for_disk_space_and_none_is_lost(live, disk):
    live.submit("train", f"{WAIT}; seq 50000; touch said; seq 50001 400000")
    until(lambda: live.log("train"))
    fill_blocks(disk)
    (live.folder / "go").touch()
    until((live.folder / "said").exists)

    (disk / "ballast").unlink()

    assert live.client.wait("train", timeout=30).state == "succeeded"
    assert live.log("train").split() == ["up", *map(str, range(1, 400001))]


def test_a_log_does_not_fill_the_disk(live, disk):
    live.submit("chatty", f"yes | head -c 60M; touch said; {WAIT}")
    until((live.folder / "said").exists)

    live.submit("other", "true")

    assert live.client.wait("other", timeout=30).state == "succeeded"
    assert until(lambda: (text := live.log("chatty")).endswith("up\n") and text).count("\0") == 0


def test_with_any_number_of_free_inodes_a_job_is_kept_or_does_not_start(live, disk):
    outcomes = set()
    for free in range(20):
        until(lambda: not any((disk / "a" / "tasks").iterdir()))
        fill_inodes(disk)
        for number in range(free):
            (disk / f"inode-{number}").unlink(missing_ok=True)

        live.submit(name := f"j{free}", "echo $$ >> pids; exec sleep 30")
        job = until(lambda n=name: (j := live.client.describe(n)).state == "running" or j.reason)
        outcomes.add("kept" if job is True else job.split(" at ")[0])
        live.client.cancel(name)
        live.client.wait(name, timeout=30)
        live.client.undrain("a")

    assert outcomes == {"kept", "could not launch: its node's disk is full"}
    pids = (live.folder / "pids").read_text().split()
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}")]
