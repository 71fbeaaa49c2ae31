"""A script that has its own handler, and into which nothing is injected."""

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
