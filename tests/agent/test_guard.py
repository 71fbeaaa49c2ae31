import asyncio
from types import SimpleNamespace

import pytest

from tidelane.agent import guard
from tidelane.agent.devices import Memory
from tidelane.agent.offload import Failed
from tidelane.model.reports import Status
from tidelane.model.states import Goal, Phase
from tidelane.model.units import GIB


class Card:
    """An 80GiB card whose processes hold each of these amounts in turn, and then the last."""

    measured = True

    def __init__(self, *held_gib):
        self.ahead = list(held_gib)

    def memory(self, _index):
        held_gib = self.ahead.pop(0) if self.ahead[1:] else self.ahead[0]
        held = {pid: gib * GIB for pid, gib in held_gib.items()}
        return Memory(80 * GIB - sum(held.values()), sum(held.values()), held)


def job(pid, goal=Goal.RUN, phase=Phase.RUNNING, granted_gib=72, is_service=False):
    launch, faults = SimpleNamespace(gpu_memory_mib=granted_gib * GIB, is_service=is_service), []
    return SimpleNamespace(
        id=str(pid),
        devices=(0,),
        assignment=SimpleNamespace(goal=goal, launch=launch),
        status=Status(str(pid), phase),
        running=SimpleNamespace(pids=lambda: [pid]),
        replica=None,
        can_shrink=False,
        is_paused=False,
        measured=lambda _: None,
        pace=lambda _: None,
        kill=faults.append,
        abandon=faults.append,
        complain=faults.append,
        faults=faults,
    )


def guarding(card, *jobs):
    return guard.Guard(card, {each.id: each for each in jobs})


def test_a_job_may_pass_its_grant_beside_a_sleeper_until_that_is_told_to_wake():
    greedy, sleeper = job(1), job(2, Goal.OFFLOAD, Phase.OFFLOADED)
    watch = guarding(Card({1: 76, 2: 2}), greedy, sleeper)

    asyncio.run(watch.patrol())
    assert not greedy.faults
    sleeper.assignment.goal = Goal.RUN
    asyncio.run(watch.patrol())

    assert greedy.faults[0].startswith("it used 76GiB of GPU 0")
    assert not sleeper.faults


@pytest.mark.parametrize(("held_gib", "stopped"), [(40, False), (55, True)])
def test_a_replica_past_its_grant_is_stopped_once_it_takes_anothers_memory(held_gib, stopped):
    replica, trainer = job(1, granted_gib=30, is_service=True), job(2, granted_gib=30)

    asyncio.run(guarding(Card({1: held_gib, 2: 5}), replica, trainer).patrol())

    assert (len(replica.faults), trainer.faults) == (stopped, [])


@pytest.mark.parametrize(("shrinks", "paused"), [(True, False), (False, True), (False, False)])
def test_a_job_that_can_empty_its_cache_is_told_and_has_a_moment_to_do_so(shrinks, paused):
    trainer, told = job(1, granted_gib=30), []
    trainer.can_shrink, trainer.is_paused, trainer.measured = True, paused, told.append
    card = Card(*[{1: 32}] * guard.PATROLS_TO_SHRINK, {1: 29 if shrinks else 32})
    watch = guarding(card, trainer, job(2, granted_gib=30))

    for _ in range(guard.PATROLS_TO_SHRINK + 1):
        asyncio.run(watch.patrol())

    assert told[0] == (32 * GIB,)
    assert bool(trainer.faults) == (not shrinks and not paused)


def test_work_waits_for_its_grant_and_counts_what_it_holds_itself():
    waking, card = job(1), Card({1: 3, 9: 70}, {1: 3, 9: 9}, {1: 3, 9: 8}, {})

    asyncio.run(guarding(card, waking).await_memory(waking))

    assert card.ahead == [{}]


def test_memory_that_never_shows_free_fails_the_wait_with_the_figures(monkeypatch):
    monkeypatch.setattr(guard, "MEMORY_PATIENCE_S", 0.02)
    waiting = job(1)

    with pytest.raises(Failed, match="GPU 0 has 60GiB free, and it was granted 72GiB"):
        asyncio.run(guarding(Card({9: 20}), waiting).await_memory(waiting))


@pytest.mark.parametrize(("foreign_gib", "blamed"), [(6, True), (20, False)])
def test_an_offloaded_job_is_blamed_only_if_its_going_would_free_enough(
    monkeypatch, foreign_gib, blamed
):
    monkeypatch.setattr(guard, "RESIDUE_PATIENCE_S", -1)
    monkeypatch.setattr(guard, "PATROL_S", 0)
    waiting, offloaded = job(1), job(2, Goal.OFFLOAD, Phase.OFFLOADED)
    card = Card({2: 4, 9: foreign_gib}, {})

    asyncio.run(guarding(card, waiting, offloaded).await_memory(waiting))

    assert offloaded.faults == ["it left 4GiB on GPU 0"] * blamed
