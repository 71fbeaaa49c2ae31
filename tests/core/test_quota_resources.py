"""Guarantees and limits of cores, memory and named resources."""

import pytest

from harness.core import Cluster, job, node, queue
from tidelane.core.queries import queue_views
from tidelane.model.errors import Refused
from tidelane.model.specs.parsing import parse_spec

RESOURCES = [
    ({"cpu": 16}, {"cpu": 8}, "16 of its limit of 16 cores, and it needs 8 more"),
    ({"memory": "2TiB"}, {"memory": "1TiB"}, "2TiB of its limit of 2TiB of memory"),
    ({"qpu": 2}, {"resources": {"qpu": 1}}, "2 of its limit of 2 qpu"),
]


def roomy():
    return Cluster(*(node(name, resources={"qpu": 4}) for name in "mn"))


@pytest.mark.parametrize(("limit", "each", "reason"), RESOURCES)
def test_a_limit_holds_and_is_named(limit, each, reason):
    cluster = roomy()
    [applied] = cluster.submit(queue("a", limit=limit | {"gpu": 8}))

    cluster.submit(*(job(name, queue="a", **each) for name in "pqr"), job("frugal", queue="a"))

    assert applied.warnings == []
    assert cluster.running == {"p", "q", "frugal"}
    assert reason in cluster.reason("r")


@pytest.mark.parametrize(("limit", "each", "_"), RESOURCES)
def test_at_a_limit_only_work_that_holds_that_resource_is_preempted(limit, each, _):
    cluster = roomy()
    cluster.run(queue("a", limit=limit), job("p", queue="a", **each))
    cluster.run(job("q", queue="a", priority=1, **each), job("frugal", queue="a", priority=-1))

    cluster.run(job("high", queue="a", priority=9, **each))

    assert cluster.evicted == ["p"]


@pytest.mark.parametrize(("limit", "each", "_"), RESOURCES)
def test_a_gang_above_a_limit_is_refused(limit, each, _):
    with pytest.raises(Refused, match="queue a has a limit of") as refusal:
        roomy().submit(queue("a", limit=limit), job("gang", queue="a", nodes=3, **each))

    assert refusal.value.problems[0].field == next(iter(each))


def test_work_without_gpus_takes_back_guaranteed_cores_and_no_more():
    cluster = Cluster(node("n", cpu=32))
    cluster.submit(queue("a", guarantee={"cpu": 16}), queue("b"))
    cluster.run(*(job(f"b{n}", gpus=0, cpu=8, queue="b", priority=9) for n in range(4)))

    cluster.submit(*(job(f"a{n}", gpus=0, cpu=8, queue="a") for n in range(4)))

    assert len(cluster.evicted) == 2
    assert {"a0", "a1"} < cluster.running


def test_cores_beyond_a_guarantee_do_not_stand_between_a_queue_and_its_gpus():
    cluster = Cluster(node("n", gpus=1))
    cluster.submit(queue("a", guarantee={"gpu": 1, "cpu": 4}), queue("b"))
    cluster.run(job("borrower", queue="b"))

    cluster.run(job("owner", queue="a", cpu=100))

    assert cluster.evicted == ["borrower"]


def test_one_victim_makes_both_room_and_quota():
    cluster = Cluster(node("m", gpus=2), node("n", gpus=2))
    cluster.run(queue("a", limit=2), job("own", gpus=2, queue="a"))
    cluster.wait("1h")
    cluster.run(job("cheaper", gpus=2))

    cluster.run(job("high", gpus=2, queue="a", priority=1))

    assert cluster.evicted == ["own"]


def test_views_keep_gpus_and_other_resources_apart():
    cluster = roomy()
    cluster.submit(queue("a", guarantee={"H100": 4, "cpu": 32, "qpu": 1}, limit={"memory": "1TiB"}))
    cluster.run(job("p", queue="a", cpu=8, memory="1GiB"))

    [view] = [each for each in queue_views(cluster.state) if each.name == "a"]

    assert (view.used, view.guarantee, [q.model for q in view.by_model]) == (1, 4, ["H100"])
    assert [(q.resource, q.used, q.guarantee, q.limit) for q in view.by_resource] == [
        ("cpu", 8, 32, None),
        ("memory", 1024, 0, 1024**2),
        ("qpu", 0, 1, None),
    ]


def test_a_quota_is_written_back_as_it_reads():
    spec = parse_spec(queue("a", limit={"h100": 16, "CPU": 256, "Memory": "2TiB"}))

    assert spec.written()["limit"] == {"H100": 16, "cpu": 256, "memory": "2TiB"}
    assert parse_spec(spec.written()) == spec


def test_memory_without_a_unit_gets_a_warning():
    [applied] = roomy().submit(queue("a", limit={"memory": 512}))

    assert "memory has no unit" in applied.warnings[0]
