import pytest

from harness.evictions import PATIENCE_S, Evictions, steps, weights
from harness.live import until

EVERY_STEP_ONCE = list(range(1, 15))
TRAINER, LIGHTNING = "python $SCRIPTS/huggingface.py", "python $SCRIPTS/lightning_fit.py"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, stacks_env):
    with Evictions(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.open(stacks_env)


def test_a_trainer_evicted_within_and_between_epochs_ends_with_the_same_weights(cluster, tmp_path):
    log = cluster.train(tmp_path, TRAINER, evict_at=(6, 8, 14))

    assert steps(log) == EVERY_STEP_ONCE, log
    assert not list(cluster.checkpoints.iterdir())
    assert weights(log) == weights(cluster.undisturbed(tmp_path / "alone", TRAINER))


def test_a_trainer_with_resuming_switched_off_resumes_in_its_own_way(cluster, tmp_path):
    run = f"{TRAINER} --resumes-itself; code=$?; stat -c 'saved at %Y' $TIDELANE_SAVED; exit $code"
    env = {"TIDELANE_AUTO_RESUME": "0"}

    log = cluster.train(tmp_path, f"[ $TIDELANE_RESTART_COUNT = 0 ] || WAIT_AT=; {run}", (7,), env)

    assert steps(log) == [*range(1, 8), *range(6, 15)], log
    assert int(log.rpartition("saved at ")[2]) > 0


def test_a_trainer_on_two_nodes_saves_at_one_step_that_is_later_than_its_own(cluster, tmp_path):
    run = "torchrun $SCRIPTS/huggingface.py --resumes-itself"

    log = cluster.train(tmp_path, run, evict_at=(7,), nodes=2, offload="torch")

    assert steps(log, 0) == steps(log, 1) == EVERY_STEP_ONCE, log
    first, second = weights(log)
    assert first == second


def test_a_trainer_that_is_stopped_while_offloaded_saves_its_last_step(cluster, tmp_path):
    fields = {"gpu": 2, "selector": {"node": "a"}, "workdir": str(tmp_path), "grace": "20m"}
    run = f"{TRAINER} --slowly"
    job = cluster.submit("train", run, env=cluster.job_env, offload="torch", **fields).id
    until(lambda: 3 in steps(cluster.log(job)), PATIENCE_S)
    urgent = cluster.submit("urgent", ["sleep", "600"], priority=9, **fields).id
    cluster.reaches(job, "offloaded", PATIENCE_S)

    cluster.client.cancel(job)

    cluster.reaches(job, "cancelled", PATIENCE_S)
    cluster.client.cancel(urgent)
    [checkpoint] = cluster.checkpoints.glob(f"{job}-*/**/checkpoint-*/optimizer.pt")
    assert checkpoint.parent.name == f"checkpoint-{steps(cluster.log(job))[-1]}"


def test_lightning_evicted_within_and_between_epochs_ends_with_the_same_weights(cluster, tmp_path):
    log = cluster.train(tmp_path, LIGHTNING, evict_at=(6, 8))

    assert steps(log) == EVERY_STEP_ONCE, log
    assert weights(log) == weights(cluster.undisturbed(tmp_path / "alone", LIGHTNING))


def test_lightning_forms_one_world_on_a_gang_and_resumes_it(cluster, tmp_path):
    log = cluster.train(tmp_path, LIGHTNING, evict_at=(5,), nodes=2)

    assert "1: world 2" in log
    assert steps(log, 0) == steps(log, 1) == EVERY_STEP_ONCE, log
    first, second = weights(log)
    assert first == second
