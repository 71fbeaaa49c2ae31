"""A service that stands for a pod which a Deployment made."""

from harness.core import Cluster, job, node, service
from tidelane.model.states import Stage

ADOPTED = {"labels": {"tidelane.dev/port": "8000"}, "selector": {"pool": "k"}}


def cluster_with_pod(gpus=1):
    cluster = Cluster(node("a", gpus, labels={"pool": "k"}))
    cluster.submit(service("pod", replicas="0..1", offload="vllm", **ADOPTED))
    return cluster


def stages(cluster):
    return [replica.stage for replica in cluster.allocations("pod")]


def test_it_starts_without_demand_and_then_sleeps_for_as_long_as_there_is_none():
    cluster = cluster_with_pod()
    (started,) = cluster.allocations("pod")

    cluster.wait("3h")

    assert stages(cluster) == [Stage.OFFLOADED]
    assert cluster.allocations("pod")[0].id == started.id


def test_one_that_cannot_sleep_stays_awake():
    cluster = cluster_with_pod()
    cluster.report("pod", can_offload=False, obstacle="it lacks --enable-sleep-mode")
    (started,) = cluster.allocations("pod")

    cluster.wait("3h")

    assert cluster.allocations("pod") == [started]


def test_a_sleeper_that_cannot_wake_gets_no_second_replica():
    cluster = cluster_with_pod(gpus=1)
    cluster.wait("10m")
    cluster.run(job("fixed", preemption="never"), admin=True)
    cluster.send(node("b", 1, labels={"pool": "k"}))

    cluster.demand("pod", 1)

    assert stages(cluster) == [Stage.OFFLOADED]
