from harness.core import Cluster, job, node, service
from tidelane.model.events import NodeSilent
from tidelane.model.states import Stage


def test_starting_replicas_count_as_supply():
    cluster = Cluster(node("a"))
    cluster.ignoring.add("chat")
    cluster.submit(service("chat", replicas="0..8", concurrency=2))

    for _ in range(12):
        cluster.demand("chat", 8)
        cluster.wait("5s")
        assert len(cluster.allocations("chat")) == 4
    cluster.ignoring.clear()
    cluster.wait("10m")

    assert len(cluster.noticed("started")) == len(cluster.allocations("chat")) == 4


def test_nothing_starts_while_idle_and_one_long_request_keeps_its_replica():
    cluster = Cluster(node("a"))
    cluster.submit(service("chat", replicas="0..2"))
    cluster.wait("1h")
    assert cluster.noticed("started") == []

    cluster.demand("chat", 1)
    cluster.wait("10m")
    assert cluster.noticed("started") == ["chat/0"]
    assert cluster.running == {"chat"}

    cluster.demand("chat", 0)
    cluster.wait("2m")
    assert cluster.allocations("chat") == []


def test_a_replica_and_a_job_share_a_gpu_when_their_memory_fits():
    cluster = Cluster(node("a", gpus=1))

    cluster.run(job("train", gpu_memory="40GiB"), service("chat", gpu_memory="40GiB"))

    assert cluster.gpus("train") == cluster.gpus("chat")


def test_an_evicted_job_returns_when_traffic_falls():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(service("chat", replicas="1..2", concurrency=1), job("train"))

    cluster.demand("chat", 2)
    assert cluster.evicted == ["train"]
    cluster.demand("chat", 1)
    cluster.wait("2m")

    assert cluster.running == {"chat", "train"}


def test_an_old_replica_serves_until_the_new_one_is_ready():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(service("chat", run="v1"))
    cluster.ignoring.add("chat")

    cluster.submit(service("chat", run="v2"))
    assert [replica.stage for replica in cluster.allocations("chat")] == ["running", "starting"]
    cluster.ignoring.clear()
    cluster.send()

    assert [replica.version for replica in cluster.allocations("chat")] == [1]


def test_a_rollout_goes_through_when_there_is_room_for_only_one_replica():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(service("chat", run="v1"))

    cluster.run(service("chat", run="v2"))

    assert [replica.version for replica in cluster.allocations("chat")] == [1]


def test_a_silent_nodes_replica_is_replaced_at_once():
    cluster = Cluster(node("a"), node("b"))
    cluster.run(service("chat"))
    [first] = cluster.gpus("chat")

    cluster.send(NodeSilent(first))

    assert cluster.gpus("chat").keys() == {"a", "b"}


def test_a_shorter_idle_timeout_applies_to_replicas_that_are_idle_already():
    cluster = Cluster(node("a", gpus=1))
    cluster.submit(service("chat", replicas="0..1", idle_timeout="5h", offload="vllm"))
    cluster.demand("chat", 1)
    cluster.demand("chat", 0)
    cluster.wait("30m")

    cluster.submit(service("chat", replicas="0..1", idle_timeout="10m", offload="vllm"))

    assert [replica.stage for replica in cluster.allocations("chat")] == [Stage.OFFLOADED]
    assert "wakes" in cluster.reason("chat")
