"""The pods of replicas that span nodes."""

from types import SimpleNamespace

import msgspec
import pytest

from harness.core import Cluster, node, service
from tidelane.model.events import NodeSilent, Observed
from tidelane.model.reports import Status
from tidelane.model.states import Phase
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.client.objects import Node, Pod, PodTemplate
from tidelane.pools.kubernetes.controller.manifests import pod_for
from tidelane.pools.kubernetes.controller.pod_reconciler import PodReconciler
from tidelane.server.launch.environment import launch_of


@pytest.fixture
def cluster():
    cluster = Cluster(node("a"), node("b"))
    cluster.run(service("giant", nodes=2, replicas=2, run="serve"))
    return cluster


def manifest(cluster, member):
    state = cluster.state
    on = msgspec.convert({"metadata": {"name": "a", "labels": {label_keys.POOL: "k"}}}, Node)
    body = {"spec": {"containers": [{"image": "server"}]}}
    template = msgspec.convert({"metadata": {"namespace": "ml"}, "template": body}, PodTemplate)
    spec = cluster.workload("giant").spec
    return pod_for(launch_of(state, member), spec, member.id, state.gang(member), on, template)


def test_each_pod_finds_the_leader_of_its_own_replica_by_name(cluster):
    pods = [manifest(cluster, member)["spec"] for member in cluster.allocations("giant")]

    envs = [{each["name"]: each.get("value") for each in p["containers"][0]["env"]} for p in pods]
    leaders = [f"{pods[index]['hostname']}.gang.ml.svc" for index in (0, 0, 2, 2)]
    assert [env["MASTER_ADDR"] for env in envs] == leaders
    assert [env["NODE_RANK"] for env in envs] == ["0", "1", "0", "1"]
    ports = [env["MASTER_PORT"] for env in envs]
    assert ports[0] == ports[1] != ports[2] == ports[3]


@pytest.mark.parametrize("leaders_end", ["exits", "stops responding"])
def test_a_followers_pod_is_evicted_only_after_its_leaders(cluster, leaders_end):
    leader, follower, *_ = cluster.allocations("giant")
    pods = [msgspec.convert(manifest(cluster, member), Pod) for member in (leader, follower)]
    cache, scheduler = SimpleNamespace(pool="k"), SimpleNamespace(state=cluster.state)
    reconciler = PodReconciler(None, cache, scheduler, None, None, None)

    def unwanted():
        return [reconciler._is_unwanted(pod, cluster.workload("giant")) for pod in pods]

    cluster.ignoring.add("giant")
    cluster.cancel("giant")
    assert unwanted() == [True, False]

    exited = Observed(leader.node, (Status(leader.id, Phase.EXITED, stopped=True),))
    cluster.send(exited if leaders_end == "exits" else NodeSilent(leader.node))
    assert unwanted() == [True, True]
