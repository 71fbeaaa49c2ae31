"""The gang's vote over real gloo, with a thread for each rank."""

import atexit
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch.distributed as dist

from tidelane.torch import _gang, _session
from tidelane.torch._gang import Gang, Wishes


@pytest.fixture
def form(monkeypatch):
    """Returns a gang as each of these ranks sees it, in a world of two."""
    store, own = dist.HashStore(), threading.local()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: own.rank)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    # As in a child of multiprocessing, which drops its parent's exit handlers from Python 3.13 on.
    monkeypatch.setattr(atexit, "register", lambda _: None)

    def join(rank):
        own.rank = rank
        return Gang()

    with ThreadPoolExecutor() as pool:
        yield lambda *ranks: list(pool.map(join, ranks))


def test_one_ranks_wish_reaches_all_at_the_next_boundary(form):
    first, second = form(0, 1)

    now = first.vote_in_passing(Wishes()), second.vote_in_passing(Wishes(hold=True))
    later = first.vote_in_passing(Wishes()), second.vote_in_passing(Wishes())

    assert (now, later) == ((Wishes(),) * 2, (Wishes(hold=True),) * 2)


def test_ranks_that_step_unevenly_train_on_and_never_stand_by_but_may_leave(form, monkeypatch):
    busy, idle = form(0, 1)
    monkeypatch.setattr(_gang, "STEP_PATIENCE", timedelta(seconds=0.1))

    for gang in (busy, idle):
        assert [gang.vote_in_passing(Wishes(hold=True)) for _ in range(3)][-1] == Wishes()
        assert "do not all take the same steps" in gang.obstacle
        assert gang.vote_in_passing(Wishes(hold=True, leave=True)) == Wishes(leave=True)


def test_a_rank_whose_peer_never_steps_trains_on_alone(form, monkeypatch):
    monkeypatch.setattr(_gang, "STEP_PATIENCE", timedelta(seconds=0.1))

    [alone] = form(0)

    assert "did not meet over gloo" in alone.obstacle
    assert alone.vote_in_passing(Wishes(hold=True)) == Wishes()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_data_loader_leaves_its_parents_gang_alone(form, monkeypatch, tmp_path):
    hooks = {}
    monkeypatch.setattr(os, "register_at_fork", hooks.update)
    monkeypatch.setattr(_session, "register_optimizer_step_post_hook", lambda _: None)
    session = _session.Session(str(tmp_path))
    session._gang, peer = form(0, 1)

    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            hooks["after_in_child"]()
            os._exit(0)
        finally:
            os._exit(1)

    assert os.waitpid(child, 0)[1] == 0
    peer.vote_in_passing(Wishes(hold=True))
    assert session._gang.vote(Wishes()).hold


def test_ranks_that_took_a_step_before_they_had_a_process_group_still_vote(
    form, monkeypatch, tmp_path
):
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    monkeypatch.setattr(_session, "register_optimizer_step_post_hook", lambda _: None)
    monkeypatch.setattr(_session, "AgentClient", lambda *_: Mock(goal="run", pace=False))
    monkeypatch.setattr(_session, "Mover", lambda _: Mock(reached="run"))
    session = _session.Session(str(tmp_path))
    with monkeypatch.context() as before:
        before.setattr(dist, "is_initialized", lambda: False)
        session.marked_boundary()
    own, peer = form(0, 1)
    monkeypatch.setattr(_session, "Gang", lambda: own)

    session.marked_boundary()

    peer.vote_in_passing(Wishes(hold=True))
    assert own.vote_in_passing(Wishes()).hold
    session._agent.open.assert_called_once()
