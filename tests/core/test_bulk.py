"""Large arrays and cascades are worked off a slice at a time. Work is counted, and never timed."""

import pytest

from harness.core import Cluster, job, node, queue
from tidelane.core.explain.why import explain_array
from tidelane.core.lifecycle import backlog
from tidelane.model.events import Cancel, SetHeld

SLICE = 8
MANY = 25 * SLICE


class Counted(Cluster):
    """Fails if a step changes more than a few records for each job of a slice."""

    def step(self, *sent):
        decision = super().step(*sent)
        assert len(decision.changes) <= 6 * SLICE
        return decision

    def array(self, name):
        [id_] = self.state.by_name["ada", name]
        return self.state.arrays[id_]

    def work_off(self, restarting=False):
        """Returns how many steps that took."""
        steps = 0
        while self.engine.next_step_ns <= self.now:
            self.restart() if restarting and steps % 3 == 1 else self.send()
            steps += 1
            assert steps < 4 * MANY, "the backlog does not end"
        return steps


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_JOBS_PER_STEP", SLICE)
    monkeypatch.setattr(backlog, "MAX_FORGOTTEN_PER_STEP", SLICE)
    return Counted(node("a", gpus=2))


@pytest.mark.parametrize("restarting", [False, True])
def test_each_job_is_made_cancelled_and_forgotten_once(cluster, restarting):
    cluster.submit(job("sweep", array=MANY))
    cluster.work_off(restarting)
    assert cluster.noticed("submitted") == [f"sweep.{n}" for n in range(MANY)]

    cluster.send(Cancel(cluster.array("sweep").id))
    cluster.work_off(restarting)
    assert sorted(cluster.noticed("finished")) == sorted(cluster.noticed("submitted"))
    assert cluster.noticed("started") == ["sweep.0", "sweep.1"]

    cluster.wait("2m")
    assert not cluster.state.workloads
    assert not cluster.state.arrays


@pytest.mark.parametrize(
    ("field", "outcomes"),
    [("after", {"cancelled": MANY}), ("after_any", {}), ("after_failure", {})],
)
def test_an_array_that_waits_for_an_array_costs_a_linear_amount(cluster, field, outcomes):
    cluster.submit(job("first", array=MANY), job("second", array=MANY, **{field: "first"}))
    steps = cluster.work_off()
    assert len(cluster.workload(f"second.{MANY - 1}").waits_for) == 1

    cluster.send(Cancel(cluster.array("first").id))
    steps += cluster.work_off()

    assert steps < 8 * MANY / SLICE
    assert cluster.array("second").outcomes == outcomes
    assert len(cluster.running) == (0 if outcomes else 2)


def test_a_long_chain_of_dependents_is_cancelled_through_restarts(cluster):
    cluster.submit(job("j0"))
    for n in range(1, MANY):
        cluster.submit(job(f"j{n}", after=f"j{n - 1}"))

    cluster.cancel("j0")
    cluster.work_off(restarting=True)

    assert cluster.reason(f"j{MANY - 1}") == f"it depended on j{MANY - 2}, which ended as cancelled"


def test_an_array_that_is_half_made_is_whole_to_those_who_ask(cluster):
    [first] = cluster.submit(job("sweep", array=MANY))
    [again] = cluster.submit(job("sweep", array=MANY))
    cluster.send(Cancel(f"{first.id}.{MANY - 1}"))
    cluster.submit(job("next", after_any=f"{first.id}.{MANY - 2}"))

    assert cluster.array("sweep").made < MANY - 2
    assert (again.action, again.id) == ("unchanged", first.id)
    assert cluster.reason("next") == f"waits for sweep.{MANY - 2} to end"
    why = explain_array(cluster.state, cluster.array("sweep"))
    assert why.reason.endswith(f"its array has {MANY - 3} waiting, 2 started, 1 cancelled")
    cluster.work_off()
    assert len(cluster.noticed("submitted")) == MANY + 1


def test_a_small_array_does_not_wait_for_a_large_one(cluster):
    cluster.submit(job("large", array=MANY), job("small", array=3))

    assert cluster.array("small").made == 3
    assert cluster.array("large").made < MANY


def test_no_job_of_a_paused_array_starts_even_if_it_is_resumed_half_way(cluster):
    cluster.run(job("busy", gpus=2))
    [sweep] = cluster.submit(job("sweep", array=MANY))
    cluster.work_off()

    cluster.send(SetHeld(sweep.id, True))
    cluster.finish("busy")
    assert not cluster.running
    assert cluster.reason(f"sweep.{MANY - 1}") == "paused by its owner"

    cluster.send(SetHeld(sweep.id, False))
    cluster.work_off()
    assert len(cluster.state.pending) == MANY - 2


def test_a_dry_run_that_would_replace_an_array_leaves_it_queued(cluster):
    cluster.submit(job("sweep", array=MANY))
    cluster.work_off()

    cluster.submit(job("sweep", array=2), replace=True, dry_run=True)

    assert len(cluster.state.pending) == MANY - 2


def test_pruning_an_array_frees_its_queue_at_once(cluster):
    cluster.submit(queue("lab"), job("sweep", array=MANY, queue="lab"))

    results = cluster.submit(prune=True, admin=True)

    assert [(r.name, r.ends) for r in results] == [("sweep", ["sweep.0", "sweep.1"]), ("lab", [])]


def test_the_limit_on_parallel_jobs_holds_while_jobs_are_being_made(cluster):
    cluster.submit(job("sweep", array=MANY, array_parallel=1))

    for n in range(12):
        assert cluster.running == {f"sweep.{n}"}
        cluster.finish(f"sweep.{n}")
        cluster.restart()


def test_jobs_with_a_large_spec_are_made_fewer_at_a_time(cluster):
    cluster.ignoring = {"sweep.0", "sweep.1"}

    cluster.submit(job("sweep", array=MANY, env={"TEXT": "x" * 100_000}))

    assert cluster.array("sweep").made == 1
