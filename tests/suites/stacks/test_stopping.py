"""A script that has its own handler. Without PYTHONPATH, nothing is injected into it."""

import os
import signal

import pytest

from harness.evictions import Evictions, steps

EVERY_STEP_ONCE = list(range(1, 15))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, stacks_env):
    with Evictions(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.open(stacks_env)


def test_a_script_with_workers_saves_through_a_pipe(cluster, tmp_path):
    run = "unset PYTHONPATH; python $SCRIPTS/own_handler.py | tee -a log"

    log = cluster.train(tmp_path, run, evict_at=(6,))

    assert steps(log) == EVERY_STEP_ONCE, log
    assert "saved 6" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(("nodes", "gpus"), [(2, 1), (1, 2)])
def test_rank_0_saves_under_torchrun_after_the_other_has_left(cluster, tmp_path, nodes, gpus):
    run = "unset PYTHONPATH; torchrun $SCRIPTS/own_handler.py"

    log = cluster.train(tmp_path, run, evict_at=(6,), nodes=nodes, gpu=gpus)

    assert steps(log, 0) == steps(log, 1) == EVERY_STEP_ONCE, log


def test_workers_outlive_a_sigterm_that_goes_to_torchrun_alone_as_in_a_pod(cluster, tmp_path):
    def signal_torchrun():
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)

    run = "echo $$ > pid; exec torchrun $SCRIPTS/own_handler.py"

    log = cluster.train(tmp_path, run, evict_at=(6,), evict=signal_torchrun, retries=1)

    assert steps(log) == EVERY_STEP_ONCE, log
