import pytest

from harness.core import Cluster, job, node, queue
from tidelane import Refused
from tidelane.core.explain.why import explain_array


def full_racks():
    cluster = Cluster(*(node(rack, labels={"rack": rack}) for rack in ("r1", "r2")))
    cluster.run(job("p", gpus=8, max_duration="1h"), job("q", gpus=8, max_duration="2h"))
    return cluster


def test_a_misspelt_label_is_named_however_full_the_fleet_is():
    cluster = full_racks()

    cluster.submit(job("gang", nodes=2, within="rakc"))

    assert cluster.why("gang").reason == 'no node has the label "rakc"'
    assert 'Did you mean "rack"?' in cluster.why("gang").remedies[0]


def test_a_gang_that_is_wider_than_any_rack_is_not_told_to_wait():
    cluster = full_racks()

    cluster.submit(job("gang", nodes=2, within="rack"))

    assert "in one rack, and the largest has 1 open" in cluster.why("gang").reason
    assert cluster.why("gang").remedies == ['Write "prefer_within: rack" in place of within.']


def test_the_first_job_that_could_start_is_told_when():
    cluster = full_racks()

    cluster.submit(job("vast", nodes=3), job("gang", nodes=2))

    assert cluster.why("gang").reason == "it needs 2 nodes with 1 GPU free, and there is none"
    assert cluster.why("gang").expected_start_at == 1 + 2 * 3600


def test_a_misspelt_resource_is_named():
    cluster = Cluster(node("a", resources={"licence": 1}))

    with pytest.raises(Refused, match='Did you mean "licence"'):
        cluster.submit(job("solve", resources={"license": 1}))


@pytest.mark.parametrize(
    ("guarantee", "limit"), [(9, 4), ({"H100": 9}, {"h100": 4}), ({"H100": 5, "L4": 4}, 4)]
)
def test_a_guarantee_above_the_queues_own_limit_is_refused(guarantee, limit):
    with pytest.raises(Refused, match=r"it is 9 .*GPUs, and the queue's limit is 4"):
        Cluster().submit(queue("a", guarantee=guarantee, limit=limit))


def test_a_gang_is_told_when_the_room_is_in_different_racks():
    cluster = Cluster(*(node(name, labels={"rack": name[0]}) for name in ("a1", "a2", "b1")))
    cluster.run(job("p", selector={"node": "a1"}))

    cluster.submit(job("gang", gpus=8, nodes=2, within="rack"))

    assert cluster.why("gang").reason == "it needs 2 nodes in one rack; the best has room on 1"


def test_an_array_is_explained_by_its_first_job_that_waits():
    cluster = Cluster(node("a", gpus=2))
    cluster.submit(job("sweep", array=5))
    cluster.finish("sweep.0", exit_code=1)

    why = explain_array(cluster.state, cluster.state.arrays[cluster.workload("sweep.0").array])

    assert (why.name, why.state) == ("sweep.3", "pending")
    assert why.reason.endswith("; its array has 2 waiting, 2 started, 1 failed")


def test_jobs_ahead_are_counted_in_the_order_in_which_they_then_start():
    cluster = Cluster(node("n", gpus=1))
    cluster.submit(queue("busy"), queue("idle"), queue("owed", guarantee={"H100": 1}))
    cluster.run(job("first", queue="owed", preemption="never"))
    cluster.submit(job("old", queue="busy"), job("urgent", queue="idle", priority=1))
    cluster.submit(job("notebook", queue="busy", idle_timeout="1h"))

    ahead = {name: cluster.why(name).reason for name in ("urgent", "notebook", "old")}

    assert [reason.partition("free; ")[2] for reason in ahead.values()] == [
        "",
        "1 job ahead of it",
        "2 jobs ahead of it",
    ]
    for name, before in zip(ahead, ("first", *ahead), strict=False):
        cluster.finish(before)
        assert cluster.running == {name}


def test_a_job_of_a_queue_with_a_smaller_share_is_ahead_of_an_older_one():
    cluster = Cluster(node("n", gpus=1))
    cluster.run(queue("busy"), queue("idle"), job("first", queue="busy"))

    cluster.submit(job("older", queue="busy"), job("younger", queue="idle"))

    assert "ahead" not in cluster.why("younger").reason
    assert "1 job ahead of it" in cluster.why("older").reason


def test_jobs_that_wait_for_another_queues_limit_are_not_ahead():
    cluster = Cluster(node("m"), node("n", gpus=1))
    cluster.submit(queue("a", limit=1), queue("b"))
    cluster.run(job("a0", queue="a", priority=3), job("b0", 8, queue="b", priority=3))

    cluster.submit(job("a1", queue="a", priority=3), job("b1", 8, queue="b"))

    assert "ahead" not in cluster.why("b1").reason


def test_a_job_at_its_limit_is_told_when_it_will_start():
    cluster = Cluster(node("m"), node("n"))
    cluster.submit(queue("a", limit=8))
    cluster.run(job("first", 8, queue="a", max_duration="2h"))

    cluster.submit(job("second", 8, queue="a"))

    assert cluster.why("second").expected_start_at == cluster.now / 10**9 + 7200


def test_priority_is_not_the_advice_against_a_guarantee():
    cluster = Cluster(node("n"))
    cluster.submit(queue("a", guarantee=8), queue("b"))
    cluster.run(job("owner", 8, queue="a"))

    cluster.submit(job("urgent", 8, queue="b", priority=100))

    assert "guarantee" in cluster.why("urgent").remedies[0]
