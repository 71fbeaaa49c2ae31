import pytest

from harness.core import Cluster, job, node
from tidelane.model.events import Measured, WarningDelivered
from tidelane.model.reports import Load
from tidelane.model.units import HOUR, SECOND, parse_duration


@pytest.fixture
def cluster():
    cluster = Cluster(node("a"))
    cluster.run(job("notebook", idle_timeout="30m"))
    return cluster


def spend(cluster, duration, **load):
    """Its node reports this load every five seconds. Returns its state and reason."""
    report = Measured("a", (Load(cluster.allocations("notebook")[0].id, **load),))
    cluster.send(report)
    for _ in range(parse_duration(duration) // (5 * SECOND)):
        cluster.now += 5 * SECOND
        cluster.send(report)
    return cluster.state_of("notebook"), cluster.reason("notebook")


def deliver_warning(cluster):
    cluster.send(WarningDelivered(cluster.workload("notebook").id))


def test_computing_takes_the_warning_back_and_starts_the_clock_anew(cluster):
    assert spend(cluster, "24m", gpu_milli=0, cpu_milli=4000) == ("running", "")
    assert "will be ended in 5m" in spend(cluster, "2m", gpu_milli=0)[1]
    assert spend(cluster, "5s", gpu_milli=300) == ("running", "")
    assert spend(cluster, "29m55s", gpu_milli=0)[0] == "running"
    deliver_warning(cluster)
    assert spend(cluster, "5s", gpu_milli=0) == ("cancelled", "it was idle for 30m")


def test_it_is_not_ended_while_the_warning_is_on_its_way_to_its_node(cluster):
    assert spend(cluster, "31m", gpu_milli=0)[0] == "running"
    deliver_warning(cluster)
    assert spend(cluster, "0s", gpu_milli=0)[0] == "cancelled"


def test_time_in_which_the_server_was_away_ends_no_job(cluster):
    spend(cluster, "26m", gpu_milli=0)
    deliver_warning(cluster)

    cluster.now += HOUR

    assert spend(cluster, "3m", gpu_milli=0)[0] == "running"


def test_a_warning_from_before_a_restart_is_taken_back(cluster):
    assert spend(cluster, "26m", gpu_milli=0)[1]
    cluster.restart()
    assert spend(cluster, "0s", gpu_milli=300) == ("running", "")


def test_time_in_which_requests_pause_it_is_not_idleness(cluster):
    assert spend(cluster, "31m", gpu_milli=0, paused=True)[0] == "paused"
    assert spend(cluster, "1m", gpu_milli=0) == ("running", "")


def test_where_nothing_measures_the_gpus_the_cpu_counts(cluster):
    assert spend(cluster, "31m", cpu_milli=900) == ("running", "")
