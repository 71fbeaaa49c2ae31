"""How a gang agrees on a boundary, over real gloo, with a thread for each rank."""

import atexit
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from harness.live import until
from tidelane.torch import _boundaries, _gang, _session
from tidelane.torch._boundaries import Position, Progress
from tidelane.torch._gang import Gang, Wishes


class Rank:
    def __init__(self):
        self.wishes, self.position = Wishes(), Position(1)
        self.gang = Gang(lambda: self.wishes, self.position)

    def step(self):
        self.position = self.position.step_end
        return self.gang.stops_at(self.position, self.position.step_end)

    def train_until_stopped(self):
        until(self.step)
        agreed = self.gang.vote(self.wishes)
        self.wishes = Wishes()
        self.gang.go_on()
        return self.position, agreed


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture
def form(monkeypatch, pool):
    """Returns these ranks of a world of two."""
    store, own, exits = dist.HashStore(), threading.local(), []
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: own.rank)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setattr(atexit, "register", exits.append)

    def join(rank):
        own.rank = rank
        return Rank()

    yield lambda *ranks: list(pool.map(join, ranks))
    for finish in exits:
        finish()


@pytest.fixture
def session(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "register_at_fork", Mock())
    monkeypatch.setattr(_boundaries, "watch", Mock())
    monkeypatch.setattr(_session, "AgentClient", lambda *_: Mock(goal="run", pace=False))
    monkeypatch.setattr(_session, "Mover", lambda _: Mock(reached="run"))
    made = _session.Session(str(tmp_path))
    made._agent.stopping = False
    return made


def test_one_ranks_wish_stops_all_at_the_step_of_the_one_that_has_run_ahead(form, pool):
    slow, ahead = form(0, 1)
    for _ in range(5):
        ahead.step()

    slow.wishes = Wishes(hold=True)
    first, second = pool.map(Rank.train_until_stopped, (slow, ahead))

    assert first == second
    assert first[0].steps > 6
    assert first[1].hold


def test_a_rank_that_outlasts_all_patience_does_not_end_the_voting(form, pool, monkeypatch):
    """As when rank 0 evaluates, while another's host runs on past collectives that end later."""
    monkeypatch.setattr(_gang, "STEP_PATIENCE_S", 0.05)
    evaluating, other = form(0, 1)
    other.wishes = Wishes(hold=True)
    until(lambda: other.gang._target)

    assert [other.step() for _ in range(3)] == [False] * 3
    monkeypatch.setattr(_gang, "STEP_PATIENCE_S", 60)
    first, second = pool.map(Rank.train_until_stopped, (evaluating, other))

    assert first == second
    assert evaluating.gang.obstacle == other.gang.obstacle == ""


def test_ranks_that_step_unevenly_train_on_and_never_stand_by_but_may_leave(form):
    busy, idle = form(0, 1)
    for _ in range(100):
        busy.step()

    for rank in (busy, idle):
        until(lambda rank=rank: "do not all take the same steps" in rank.gang.obstacle)
        rank.wishes = Wishes(hold=True)
        assert not rank.step()
        rank.wishes = Wishes(leave=True)
        assert rank.step()


def test_a_rank_whose_peer_never_steps_trains_on_alone(form, monkeypatch):
    monkeypatch.setattr(_gang, "JOIN_PATIENCE", timedelta(seconds=0.1))

    [alone] = form(0)
    alone.wishes = Wishes(hold=True)

    assert "did not meet over gloo" in alone.gang.obstacle
    assert not alone.step()


def test_a_group_that_is_only_for_gpus_is_lent_a_backend_for_the_cpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    world = dist.ProcessGroup(dist.HashStore(), 0, 1)
    gang, flag = Rank().gang, torch.ones(1)
    monkeypatch.setattr(dist.distributed_c10d._world, "default_pg", world)
    with pytest.raises(RuntimeError, match="No backend"):
        world.allreduce([flag])

    gang.carry_cpu_collectives()

    assert world.allreduce([flag]).wait()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_data_loader_leaves_its_parents_gang_alone(form, pool, session):
    own, peer = form(0, 1)
    session._gang = own.gang

    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os.register_at_fork.call_args.kwargs["after_in_child"]()
            own.gang._finish()
            os._exit(0)
        finally:
            os._exit(1)

    assert os.waitpid(child, 0)[1] == 0
    peer.wishes = Wishes(hold=True)
    assert all(agreed.hold for _, agreed in pool.map(Rank.train_until_stopped, (own, peer)))


def test_ranks_that_took_steps_before_they_had_a_process_group_count_anew(
    form, monkeypatch, session
):
    with monkeypatch.context() as before:
        before.setattr(dist, "is_initialized", lambda: False)
        for _ in range(3):
            session.marked_boundary()
    own, peer = form(0, 1)
    monkeypatch.setattr(_session, "Gang", lambda *_: own.gang)

    session.marked_boundary()

    assert (session._gang, session._progress.position) == (own.gang, peer.position)
    session._agent.open.assert_called_once()


def test_a_job_that_is_being_stopped_does_not_begin_an_offload(session):
    """Its handler may have taken the signal already, and none would come to end the wait."""
    session.marked_boundary()
    session._agent.goal, session._agent.stopping = "offload", True

    session.marked_boundary()

    session._mover.obey.assert_not_called()


@pytest.mark.parametrize(
    ("pass_s", "passes", "wait_s", "boundaries"),
    [(1, 16, 1.5, 15), (0.25, 4, 1.5, 0), (9, 1, 9.5, 0)],
)
@pytest.mark.parametrize("optimizers", [1, 2])
def test_the_wait_that_is_told_is_the_longest_between_two_boundaries(
    monkeypatch, pass_s, passes, wait_s, boundaries, optimizers
):
    clock = Mock(now_s=0)
    clock.monotonic = lambda: clock.now_s
    monkeypatch.setattr(_boundaries, "time", clock)
    progress = Progress()

    for paused_s in (0, 0, 60):
        offered = 0
        clock.now_s += paused_s
        for _ in range(passes):
            clock.now_s += pass_s
            upcoming = progress.upcoming
            offered += progress.pass_ended() and progress.position == upcoming
        clock.now_s += 0.5
        for _ in range(optimizers):
            progress.step_ended()

    assert (progress.wait_s(mid_step=True), offered) == (wait_s, boundaries)
    assert progress.wait_s(mid_step=False) == passes * pass_s + 0.5
