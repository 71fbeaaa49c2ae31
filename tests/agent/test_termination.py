"""The order of SIGTERMs, on real processes. Loader workers are forks that take PyTorch's name."""

import os
import signal
import subprocess
import sys

import pytest

from harness.live import until
from tidelane.agent import process_tree
from tidelane.agent.termination import Termination

SAVER = """
import multiprocessing, os, signal, sys, time

def work(orders, ready):
    if "loader" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        open("/proc/self/comm", "w").write("pt_data_worker")
    ready.send(1)
    time.sleep(600)

def save(*_):
    time.sleep(0.3)
    os.write(1, b"saved\\n" if worker.is_alive() else b"lost its worker\\n")
    if "joins" in sys.argv:
        worker.join()
    os._exit(0)

(orders, _sender), (answers, ready) = multiprocessing.Pipe(False), multiprocessing.Pipe(False)
worker = multiprocessing.get_context("fork").Process(target=work, args=(orders, ready))
worker.start()
answers.recv()
signal.signal(signal.SIGTERM, save)
open(f"ready-{os.getpid()}", "w").close()
time.sleep(600)
"""
LAUNCHER = """
import os, signal, subprocess, sys
rank = subprocess.Popen([sys.executable, "saver.py", "loader"], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: os.killpg(rank.pid, signal.SIGTERM))
open("ready-launcher", "w").close()
rank.wait()
"""


@pytest.fixture
def stop(tmp_path):
    """Runs a shell line, stops it, and returns its output when all its processes have ended."""
    (tmp_path / "saver.py").write_text(SAVER)
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    pids = []

    def run(line, ready=1):
        with (tmp_path / "output").open("w") as output:
            root = subprocess.Popen(
                ["sh", "-c", 'sh -c "$0"; true', line],
                cwd=tmp_path,
                env=os.environ | {"PYTHON": sys.executable},
                stdout=output,
                start_new_session=True,
            )
        until(lambda: len(list(tmp_path.glob("ready-*"))) == ready)
        pids.extend(process_tree.descendants(root.pid))
        termination = Termination(root.pid)
        until(lambda: termination.advance() or not any(map(is_alive, pids)))
        root.wait()
        return (tmp_path / "output").read_text().split("\n")[:-1]

    yield run
    for pid in filter(is_alive, pids):
        process_tree.signal_one(pid, signal.SIGKILL)


def is_alive(pid):
    return process_tree.stat_fields(pid)[0] not in b"ZX"


@pytest.mark.parametrize("kind", ["loader", "plain"])
def test_workers_and_pipes_outlive_the_save(stop, kind):
    assert stop(f"$PYTHON saver.py {kind} | cat | tee log") == ["saved"]


def test_a_launcher_that_signals_process_groups_waits_for_the_save(stop):
    assert stop("$PYTHON launcher.py", ready=2) == ["saved"]


def test_a_shell_does_not_go_on_to_its_next_command(stop):
    assert stop("$PYTHON saver.py; echo went on") == ["saved"]


def test_several_savers_all_save(stop):
    assert stop("$PYTHON saver.py & $PYTHON saver.py loader & wait", ready=2) == ["saved"] * 2


@pytest.mark.parametrize("kind", ["loader", "plain"])
def test_the_trap_of_a_shell_above_a_saver_runs(stop, kind):
    line = f"trap 'echo trapped; exit' TERM; $PYTHON saver.py {kind}; echo went on"
    assert stop(line) == ["saved", "trapped"]


def test_a_trap_is_not_kept_waiting_by_a_plain_child(stop):
    line = "trap 'echo trapped; exit' TERM; x=$(touch ready-1; exec sleep 600)"
    assert stop(line) == ["trapped"]


def test_a_saver_that_waits_for_its_worker_to_end_is_not_kept_waiting(stop):
    assert stop("$PYTHON saver.py joins") == ["saved"]
