"""One cluster under load goes through every fault in turn, as a real one would."""

import signal
from contextlib import ExitStack

import pytest

from harness.live import is_gone, until
from harness.redundant import NO_HARM, Load, Redundant
from harness.wire import Wire


@pytest.fixture(scope="module")
def wires(postgres):
    """Each server's way to the database."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(Wire(postgres.port)) for name in ("one", "two")}


@pytest.fixture(scope="module")
def _serving(postgres, wires, tmp_path_factory):
    with Redundant(tmp_path_factory.mktemp("failover"), postgres.fresh_database()) as cluster:
        cluster.up(database_ports={name: wire.port for name, wire in wires.items()})
        yield cluster, cluster.serve(gpu=1)


@pytest.fixture
def cluster(_serving):
    """Whatever a test does to it, no job may be lost, stopped or repeated, and no request fail."""
    cluster, url = _serving
    pid = cluster.sleeper("long", gpu=1)
    with Load(cluster, url) as load:
        yield cluster
    assert not is_gone(pid)
    assert cluster.log("long") == f"{pid}\n"
    cluster.client.cancel("long")
    assert load.tally() == NO_HARM
    assert load.statuses


def test_a_standby_takes_over_from_a_killed_leader_five_times(cluster):
    for _ in range(5):
        heir = cluster.standby
        cluster.kill_the_leader()
        assert cluster.leader == heir


def test_a_frozen_leader_wakes_as_a_standby_and_stops_nothing(cluster):
    frozen, heir = cluster.leader, cluster.standby
    cluster.signal(frozen, signal.SIGSTOP)
    try:
        pid = cluster.sleeper("late")
    finally:
        cluster.signal(frozen, signal.SIGCONT)

    until(lambda: cluster.is_standing_by(frozen))
    cluster.runs_a_job(cluster.client_of(frozen))

    assert cluster.leader == heir
    assert not is_gone(pid)
    cluster.client.cancel("late")


def test_a_leader_that_is_cut_off_from_the_database_is_replaced(cluster, wires):
    cut_off, heir = cluster.leader, cluster.standby
    wires[cut_off].cut()
    try:
        cluster.runs_a_job(cluster.client_of(heir))
    finally:
        wires[cut_off].mend()

    until(lambda: cluster.is_standing_by(cut_off))
    assert cluster.leader == heir


def test_work_goes_on_through_a_crash_of_the_database(cluster, postgres):
    leader = cluster.leader
    postgres.crash()
    try:
        until(lambda: cluster.is_standing_by(leader))
    finally:
        postgres.start()

    assert cluster.runs_a_job()
