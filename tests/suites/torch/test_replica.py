"""A replica is told to sleep while one of its threads is still at work."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from torch import nn

from tidelane.torch import _boundaries, _idle, _session


@pytest.fixture
def replica(monkeypatch, tmp_path):
    monkeypatch.setenv("TIDELANE_REPLICA", "0")
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    monkeypatch.setattr(_boundaries, "watch", Mock())
    monkeypatch.setattr(_session, "AgentClient", lambda *_: Mock(goal="offload"))
    monkeypatch.setattr(_session, "Mover", lambda _: Mock(reached="run"))
    return _session.Session(str(tmp_path))


def test_its_tensors_stay_until_a_request_whose_caller_has_gone_is_over(replica):
    begun = threading.Event()

    class Slow(nn.Module):
        def forward(self):
            begun.set()
            time.sleep(0.2)
            return replica._mover.obey.called

    with ThreadPoolExecutor() as pool:
        moved_under_it = pool.submit(Slow())
        begun.wait()
        replica._ordered()

    assert (moved_under_it.result(), replica._mover.obey.called) == (False, True)


def test_a_thread_that_only_polls_does_not_keep_it_awake(replica, monkeypatch):
    monkeypatch.setattr(_idle, "SPIN_PATIENCE_S", 0.02)
    monkeypatch.setattr(_idle, "_any_running", lambda: True)

    replica._ordered()

    assert replica._mover.obey.called


def test_a_running_thread_is_seen_as_such():
    assert _idle._state(threading.get_native_id()) == b"R"
