import pytest

from harness.core import Cluster, job, node
from tidelane import Refused
from tidelane.model.events import Drain, NodeSilent


def test_a_job_that_cannot_launch_backs_off_and_the_next_runs():
    cluster = Cluster(node("a", gpus=1))
    cluster.ignoring.add("broken")
    cluster.submit(job("broken"), job("healthy"))

    cluster.finish("broken", 127, launched=False, fault="trian.py: No such file")

    assert cluster.running == {"healthy"}
    assert "No such file; trying again in" in cluster.reason("broken")


def test_a_newcomer_gets_exactly_the_freed_pair_across_a_restart():
    cluster = Cluster(node("a", gpus=8))
    cluster.run(*(job(name, gpus=2) for name in "pqrs"))
    freed = cluster.gpus("q")
    cluster.finish("q")

    cluster.restart()
    cluster.run(job("new", gpus=2))

    assert cluster.gpus("new") == freed


def test_a_job_is_retried_as_often_as_it_asks():
    cluster = Cluster(node("a"))
    cluster.run(job("flaky", retries=1))

    cluster.finish("flaky", 3)
    cluster.wait("1s")
    assert cluster.running == {"flaky"}

    cluster.finish("flaky", 4)
    assert (cluster.state_of("flaky"), cluster.workload("flaky").exit_code) == ("failed", 4)


def test_a_job_ends_at_its_time_limit():
    cluster = Cluster(node("a"))
    cluster.run(job("slow", max_duration="1h"))

    cluster.wait("61m")

    assert (cluster.state_of("slow"), cluster.reason("slow")) == (
        "failed",
        "reached its time limit of 1h",
    )


def test_only_jobs_that_end_in_time_pass_a_larger_one():
    cluster = Cluster(node("a", gpus=4))
    cluster.run(job("first", gpus=2, max_duration="1h"))

    cluster.submit(
        job("big", gpus=4), job("long", max_duration="2h"), job("short", max_duration="30m")
    )

    assert cluster.running == {"first", "short"}


def test_two_whole_gpu_jobs_never_share_a_card_but_fractions_do():
    cluster = Cluster(node("a", gpus=2))

    cluster.submit(job("p", gpu_memory="8GiB"), job("h1", gpus=0.5), job("h2", gpus=0.5))
    cluster.submit(job("q", gpu_memory="8GiB"))

    assert cluster.running == {"p", "h1", "h2"}


def test_a_job_on_a_silent_node_is_lost_and_not_run_again_until_the_node_is_declared_dead():
    cluster = Cluster(node("a"))
    cluster.run(job("train"))
    cluster.send(node("b"), NodeSilent("a"))

    cluster.wait("1d")
    assert cluster.state_of("train") == "lost"

    cluster.send(Drain("a", force=True))
    assert cluster.gpus("train") == {"b": [0]}


def test_a_lost_job_that_is_cancelled_says_so():
    cluster = Cluster(node("a"))
    cluster.run(job("train"))
    cluster.send(NodeSilent("a"))

    cluster.cancel("train")

    assert cluster.state_of("train") == "lost"
    assert "counts as cancelled" in cluster.reason("train")


def test_a_refused_spec_takes_the_rest_of_its_request_with_it():
    cluster = Cluster(node("a"))

    with pytest.raises(Refused, match='write "gpu: 8" and "nodes: 2"'):
        cluster.submit(job("fine"), job("huge", gpus=16))

    assert not cluster.state.workloads


def test_applying_again_does_nothing_and_a_running_job_is_replaced_only_on_request():
    cluster = Cluster(node("a"))
    cluster.run(job("train"))

    assert cluster.submit(job("train"))[0].action == "unchanged"
    with pytest.raises(Refused, match="--replace"):
        cluster.submit(job("train", gpus=2))
    assert cluster.submit(job("train", gpus=2), replace=True)[0].action == "replaced"
    assert cluster.gpus("train") == {"a": [0, 1]}


def test_a_job_goes_around_a_node_whose_disk_is_full():
    cluster = Cluster(node("a", gpus=1), node("b", gpus=2))
    cluster.ignoring.add("train")
    cluster.submit(job("train"))
    [full] = cluster.gpus("train")

    cluster.finish("train", 127, launched=False, disk_full=True, fault="no space")
    cluster.ignoring.clear()
    cluster.restart()
    cluster.wait("2s")

    assert "train" in cluster.running
    assert full not in cluster.gpus("train")
    assert "disk" in cluster.state.nodes[full].closed
    cluster.wait("1m")
    assert not cluster.state.nodes[full].closed


def test_a_job_outlasts_a_full_disk_but_not_for_ever():
    cluster = Cluster(node("a"))
    cluster.ignoring.add("train")
    cluster.submit(job("train"))
    launches = 0

    while cluster.allocations("train") and launches < 100:
        cluster.finish("train", 127, launched=False, disk_full=True, fault="no space")
        cluster.wait("6m")
        launches += 1

    assert (launches, cluster.state_of("train")) == (15, "failed")
