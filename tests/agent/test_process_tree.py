import os
import signal
import subprocess

from harness.live import until
from tidelane.agent import process_tree


def test_processes_that_come_and_go_between_two_looks_are_seen(monkeypatch):
    monkeypatch.setattr(process_tree, "_KERNEL_LISTS_CHILDREN", False)
    script = "read _; sleep 60 & echo $!; wait; read _"
    with subprocess.Popen(["sh", "-c", script], stdin=-1, stdout=-1, bufsize=0) as shell:
        assert process_tree.descendants(shell.pid) == []

        shell.stdin.write(b"\n")
        child = int(shell.stdout.readline())
        assert process_tree.descendants(shell.pid) == [child]

        os.kill(child, signal.SIGKILL)
        until(lambda: process_tree.descendants(shell.pid) == [])


def test_a_signal_reaches_a_process_born_since_the_last_one(monkeypatch):
    monkeypatch.setattr(process_tree, "_KERNEL_LISTS_CHILDREN", False)
    script = "read _; sleep 60 & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], stdin=-1, stdout=-1, bufsize=0) as shell:
        assert [process_tree.signal_descendants(shell.pid, 0) for _ in range(3)] == [[]] * 3

        shell.stdin.write(b"\n")
        child = int(shell.stdout.readline())

        assert process_tree.signal_descendants(shell.pid, signal.SIGKILL) == [child]
