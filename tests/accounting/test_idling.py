import asyncio
from types import SimpleNamespace

import pytest

from harness.core import Cluster, job, node
from tidelane.model.events import Measured
from tidelane.model.reports import Load
from tidelane.model.units import parse_duration
from tidelane.server.controllers import interactive


@pytest.fixture
def notebook(monkeypatch):
    """A job with an idle_timeout of 30m, and a way to let time pass with a given load.

    A warning reaches the node only once that time has passed.
    """
    monkeypatch.setattr(interactive, "tell", lambda *_: asyncio.sleep(0))
    cluster = Cluster(node("a"))
    cluster.run(job("notebook", idle_timeout="30m"))
    idlers = interactive.Idlers(SimpleNamespace(state=cluster.state, post=cluster.send))

    async def spend(duration, **load):
        cluster.send(Measured("a", (Load(cluster.allocations("notebook")[0].id, **load),)))
        for _ in range(parse_duration(duration) // interactive.LOOK_EVERY_NS):
            idlers.look()
        return cluster.state_of("notebook"), cluster.reason("notebook")

    return lambda duration, **load: asyncio.run(spend(duration, **load))


def test_computing_takes_the_warning_back_and_starts_the_clock_anew(notebook):
    assert notebook("24m", gpu_milli=0, cpu_milli=4000) == ("running", "")
    assert "will be ended in 5m" in notebook("2m", gpu_milli=0)[1]
    assert notebook("1s", gpu_milli=300) == ("running", "")
    assert notebook("29m59s", gpu_milli=0)[0] == "running"
    assert notebook("1s", gpu_milli=0) == ("cancelled", "it was idle for 30m")


def test_it_is_not_ended_while_the_warning_is_on_its_way_to_its_node(notebook):
    assert notebook("31m", gpu_milli=0)[0] == "running"
    assert notebook("1s", gpu_milli=0)[0] == "cancelled"


def test_time_in_which_requests_pause_it_is_not_idleness(notebook):
    assert notebook("1h", gpu_milli=0, paused=True)[0] == "paused"


def test_where_nothing_measures_the_gpus_the_cpu_counts(notebook):
    assert notebook("1h", cpu_milli=900) == ("running", "")
