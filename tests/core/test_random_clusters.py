"""A slice of the random runs, and a planted bug for each promise that they check."""

import pytest

from harness.random_clusters import play
from tidelane.core import queries
from tidelane.core.preemption import policy
from tidelane.core.scheduling import reservations
from tidelane.core.scheduling.suspended import SuspendedJobs
from tidelane.core.scheduling.vacating import Vacating
from tidelane.core.state.cluster_state import ClusterState


@pytest.mark.parametrize("seed", [*range(40), 6376, *range(10_000, 10_008)])
def test_the_scheduler_keeps_its_promises(seed):
    print(f"To replay: python -m benchmarks.campaign scheduling --replay {seed}")

    assert play(seed).changes


def catches(broken_promise):
    with pytest.raises(AssertionError, match=broken_promise):  # noqa: PT012
        for seed in range(200):
            play(seed)


def test_it_catches_equals_that_evict_each_other(monkeypatch):
    monkeypatch.setattr(policy.PreemptionPolicy, "_outranks", lambda *_: True)
    monkeypatch.setattr(policy.Precedence, "__gt__", lambda *_: True)

    catches("evictions are not bounded")


def test_with_precedence_the_same_bug_cannot_loop(monkeypatch):
    monkeypatch.setattr(policy.PreemptionPolicy, "_outranks", lambda *_: True)
    monkeypatch.setattr("harness.random_clusters.WatchedCluster.check_reservation", lambda *_: None)

    assert all(play(seed).changes for seed in range(10))


def test_it_catches_a_timer_that_never_stops(monkeypatch):
    def end_cycle(self):
        self._state.set_alarm("suspended jobs", self._state.now + 10**12, schedules=True)

    monkeypatch.setattr(SuspendedJobs, "end_cycle", end_cycle)

    catches("does not settle")


def test_it_catches_a_read_that_changes_a_decision(monkeypatch):
    def queue_views(state):
        for queue in state.queues.all():
            queue.past = queue.usage_until(state.now + 10**12)

    monkeypatch.setattr(queries, "queue_views", queue_views)

    catches("reads changed a decision")


def test_it_catches_a_release_that_wakes_nobody(monkeypatch):
    monkeypatch.setattr(ClusterState, "_frees", lambda *_: False)

    catches("GPUs idle|suspended for good")


def test_it_catches_a_reservation_that_is_not_kept(monkeypatch):
    reserve_for = reservations.Reservations.reserve_for

    def forgetful(self, alike):
        if alike.reservation and alike.reservation.holding:
            alike.reservation = None
        return reserve_for(self, alike)

    monkeypatch.setattr(reservations.Reservations, "reserve_for", forgetful)

    catches("not honoured")


def test_it_catches_work_that_outstays_an_advance_reservation(monkeypatch):
    monkeypatch.setattr(Vacating, "_act_on", lambda *_: None)

    with pytest.raises(AssertionError, match="outstays"):  # noqa: PT012
        for seed in range(10_000, 10_200):
            play(seed)
