"""Guarantees that have to hold whatever happened before."""

import pytest

from harness.core import Cluster, job, node, queue


def test_a_guarantee_that_is_moved_to_another_queue_is_honoured():
    cluster = Cluster(node("n"))
    cluster.submit(queue("a", guarantee=8), queue("b"))
    cluster.run(job("b1", 8, queue="b"))
    for owner, other in ("ab", "ba", "ab", "ba"):
        cluster.submit(queue(owner, guarantee=8), queue(other))
        cluster.submit(job("a1", 8, queue="a"))

        assert cluster.running == {f"{owner}1"}


def test_a_borrower_does_not_take_over_its_victims_entitlement():
    cluster = Cluster(node("m"), node("n"))
    cluster.submit(queue("a", guarantee=8), queue("b", guarantee=8), queue("x"))
    cluster.run(job("prepare", 0, queue="b"))
    cluster.submit(job("owed", 8, queue="b", after=["prepare"]))
    cluster.run(job("x0", 8, queue="x"), job("x1", 8, queue="x"))
    cluster.run(job("a1", 8, queue="a"))
    cluster.cancel("x0")
    cluster.cancel("x1")
    cluster.run(job("a2", 8, queue="a", priority=50))
    cluster.run(job("x2", 8, queue="x", priority=10))

    cluster.finish("prepare")

    assert cluster.running == {"a2", "owed"}


def test_priority_counts_within_a_queue_after_a_reclaim():
    cluster = Cluster(node("n"))
    cluster.submit(queue("a", guarantee=8), queue("x"))
    cluster.run(job("prepare", 0, queue="a"))
    cluster.submit(job("urgent", 8, queue="a", priority=100, after=["prepare"]))
    cluster.run(job("borrower", 8, queue="x"))
    cluster.run(job("low", 8, queue="a"))

    cluster.finish("prepare")

    assert cluster.running == {"urgent"}


def test_work_that_never_yields_does_not_wait_for_its_queues_other_work():
    cluster = Cluster(node("m"), node("n"))
    cluster.submit(queue("a", guarantee=8))
    cluster.run(job("small", queue="a"))

    cluster.submit(*(job(name, 8, queue="a", preemption="never") for name in ("firm", "second")))

    assert cluster.running == {"small", "firm"}
    assert "cannot borrow" in cluster.reason("second")


@pytest.mark.parametrize(("resource", "half"), [("cpu", 64), ("memory", "1TiB")])
def test_a_job_with_gpus_reclaims_the_host_resources_that_it_is_guaranteed(resource, half):
    cluster = Cluster(node("n", cpu=128, memory="2TiB"))
    cluster.submit(*(queue(name, guarantee={"gpu": 4, resource: half}) for name in "ab"))
    cluster.run(*(job(name, queue="b", **{resource: half}) for name in ("b0", "b1")))

    cluster.run(job("owed", 4, queue="a", **{resource: half}))

    assert len(cluster.evicted) == 1


def test_cores_beyond_a_guarantee_do_not_cost_a_queue_its_gpus():
    cluster = Cluster(node("n", gpus=4, cpu=128))
    cluster.submit(*(queue(name, guarantee={"gpu": 4, "cpu": 8}) for name in "ab"))
    cluster.run(job("first", 4, queue="b", cpu=64))

    cluster.submit(job("second", 4, queue="a", cpu=8))

    assert cluster.running == {"first"}


def test_a_job_takes_its_queues_extras_while_another_queues_job_has_the_reservation():
    cluster = Cluster(*(node(name) for name in "lmn"))
    cluster.submit(queue("a", guarantee=24), queue("x"))
    cluster.run(job("elastic", 8, nodes="1..3", queue="a"))
    cluster.submit(job("borrower", 8, queue="x"))
    cluster.submit(job("second", 8, queue="a"))

    cluster.wait("5m")

    assert cluster.running == {"elastic", "second"}
