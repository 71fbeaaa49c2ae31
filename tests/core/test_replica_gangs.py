"""A replica that spans nodes starts, turns ready, sleeps, wakes and fails as one."""

import pytest

from harness.core import Cluster, job, node, service
from tidelane.core.queries import ready_replicas
from tidelane.model.errors import Refused
from tidelane.model.events import Drain, NodeSilent
from tidelane.model.forecasts import Forecast
from tidelane.model.states import Phase


def nodes(count):
    return Cluster(*(node(f"n{number}") for number in range(count)))


def big(**fields):
    return service("big", gpus=8, nodes=2, concurrency=1, **fields)


def stages(cluster):
    return [member.stage for member in cluster.allocations("big")]


def ready(cluster):
    return ready_replicas(cluster.state, cluster.workload("big").id)


def test_replicas_start_whole_or_not_at_all():
    cluster = nodes(5)

    cluster.submit(big(replicas=3))

    assert (len(ready(cluster)), len(cluster.gpus("big"))) == (2, 4)
    assert "it needs 2 nodes with 8 GPUs free, and there is 1" in cluster.why("big").reason


def test_it_is_ready_when_its_last_member_is():
    cluster = nodes(2)
    cluster.ignoring.add("big")
    cluster.submit(big())
    first, second = cluster.allocations("big")

    cluster.send(cluster._status(first, Phase.RUNNING))
    assert not ready(cluster)
    cluster.send(cluster._status(second, Phase.RUNNING))

    assert [replica.id for replica in ready(cluster)] == [first.id]
    assert cluster.noticed("ready") == ["big/0"]


def test_it_sleeps_and_wakes_as_one_and_jobs_use_its_gpus_between():
    cluster = nodes(2)
    cluster.submit(big(replicas="0..1", offload="vllm"))
    cluster.send(Forecast(cluster.workload("big").id, worst=1))
    assert stages(cluster) == ["offloaded"] * 2
    cluster.run(job("p", gpus=8, offload="torch"), job("q", gpus=8, offload="torch"))

    cluster.demand("big", 1)
    assert (stages(cluster), cluster.running) == (["running"] * 2, {"big"})
    cluster.demand("big", 0)
    cluster.wait("10m")

    assert stages(cluster) == ["offloaded"] * 2
    assert {"p", "q"} <= cluster.running
    assert (cluster.evicted, cluster.noticed("started").count("big/0")) == ([], 1)


def test_when_one_member_fails_the_replica_is_replaced_and_counts_one_failure():
    cluster = nodes(4)
    cluster.run(big(replicas=2))
    _, failing, *others = cluster.allocations("big")

    cluster.send(cluster._status(failing, Phase.EXITED, exit_code=1))
    assert [member.id for member in cluster.allocations("big")] == [each.id for each in others]
    assert cluster.workload("big").failures == 1

    cluster.wait("1s")
    assert len(ready(cluster)) == 2


@pytest.mark.parametrize("trouble", [Drain, NodeSilent])
def test_losing_the_node_of_any_member_moves_the_whole_replica(trouble):
    cluster = nodes(4)
    cluster.run(big())
    first, second = cluster.allocations("big")

    cluster.send(trouble(second.node))

    [replica] = ready(cluster)
    assert first.id not in cluster.state.allocations
    assert second.node not in {member.node for member in cluster.state.gang(replica)}


def test_a_replica_stays_within_one_rack():
    cluster = Cluster(*(node(name, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")))

    cluster.run(big(within="rack"))

    assert cluster.gpus("big").keys() == {"b1", "b2"}


def test_a_replica_is_not_elastic():
    with pytest.raises(Refused, match="a replica has a fixed size"):
        nodes(2).submit(service("big", nodes="1..2"))
