"""No member's spec decides alone how long others wait, or how many processes a node runs."""

import pytest

from harness.core import Cluster, job, node, queue, service
from tidelane.model import events
from tidelane.model.units import parse_duration


def time_given(cluster, name):
    (allocation,) = cluster.allocations(name)
    return allocation.kill_after_ns


@pytest.mark.parametrize(
    ("grace", "bounds", "admin", "given"),
    [
        ("2m", {}, False, None),
        ("3650d", {}, False, "10m"),
        ("1h", {}, True, None),
        ("1h", {"lab": "2h"}, False, None),
        ("1h", {"lab": "20s"}, True, "20s"),
        ("1h", {"lab": "20s", "team": "30m"}, False, "30m"),
    ],
)
def test_a_victim_gets_its_grace_up_to_the_bound_of_its_queue(grace, bounds, admin, given):
    cluster = Cluster(node("a", gpus=1))
    cluster.submit(
        queue("lab", max_grace=bounds.get("lab")),
        queue("team", parent="lab", max_grace=bounds.get("team")),
        admin=True,
    )
    cluster.run(job("train", grace=grace, queue="team"), admin=admin)
    cluster.ignoring.add("train")

    cluster.submit(service("chat"))

    assert cluster.state_of("train") == "stopping"
    assert time_given(cluster, "train") == (given and parse_duration(given))


def test_a_grace_that_will_be_cut_is_accepted_with_a_warning():
    (applied,) = Cluster(node("a")).submit(job("train", grace="1h"))

    assert "allows a grace of at most 10m" in applied.warnings[0]


def test_a_members_replica_cannot_drain_for_ever():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(service("chat", drain_timeout="3650d", grace="1m"))
    cluster.ignoring.add("chat")

    cluster.cancel("chat")

    assert time_given(cluster, "chat") == parse_duration("16m")


def test_force_reaches_every_running_job_of_an_array_that_was_cancelled():
    cluster = Cluster(node("a", gpus=2))
    cluster.submit(job("sweep", array=3))
    cluster.ignoring |= {"sweep.0", "sweep.1"}
    array = cluster.workload("sweep.0").array
    cluster.send(events.Cancel(array))

    cluster.send(events.Cancel(array, force=True))

    assert [time_given(cluster, name) for name in ("sweep.0", "sweep.1")] == [0, 0]


@pytest.mark.parametrize("size", [{"gpus": 0}, {"gpus": 0, "cpu": 0.001}, {"gpus": 0.001}])
def test_a_node_takes_only_so_many_jobs_that_book_next_to_nothing(size):
    cluster = Cluster(node("a", gpus=2))

    cluster.submit(job("many", array=120, **size))

    assert len(cluster.state.allocations) == 110
    assert "as many such jobs as they may" in cluster.reason("many.110")
    cluster.run(job("train"), job("prepare", gpus=0, cpu=1))
    cluster.finish("many.0")
    assert cluster.state_of("many.110") == "running"


def test_a_small_job_does_not_change_where_other_work_goes():
    def placed(*earlier):
        cluster = Cluster(node("a"), node("b"))
        for spec in (*earlier, job("train")):
            cluster.submit(spec)
        return cluster.gpus("train")

    assert placed(job("note", gpus=0)) == placed()


def test_an_admin_sets_how_many_small_jobs_a_node_takes():
    cluster = Cluster(node("a", resources={"small-jobs": 2}))

    cluster.submit(job("many", gpus=0, array=3))

    assert len(cluster.state.allocations) == 2


def test_small_jobs_do_not_keep_a_small_service_off_their_node():
    cluster = Cluster(node("a", resources={"small-jobs": 2}))
    cluster.submit(job("many", gpus=0, array=2))

    cluster.submit(service("router", gpus=0))

    assert cluster.state_of("router") == "running"


def test_a_budget_does_not_lift_the_hold_after_a_restore():
    cluster = Cluster(node("a"), events.SetRestoring(True))
    cluster.submit(job("train"))

    cluster.send(events.SetAdmissionHolds(()))
    assert "the database was restored" in cluster.reason("train")

    cluster.send(events.SetRestoring(False))
    assert cluster.state_of("train") == "running"
