from collections import Counter
from random import Random

import pytest

from harness.core import Cluster, job, node, service
from tidelane.model.events import Drain, Undrain
from tidelane.model.forecasts import Forecast


def stocked(*nodes, total):
    cluster = Cluster(*nodes)
    cluster.run(service("chat", replicas="2..16", offload="torch"))
    cluster.send(Forecast(cluster.workload("chat").id, worst=total))
    return cluster


def at(site, name, gpus=8):
    return node(name, gpus, labels={"site": site})


def sleepers(cluster):
    return Counter(a.node for a in cluster.allocations("chat") if a.stage == "offloaded")


@pytest.mark.parametrize(
    ("west_gpus", "expected"), [(8, {"east-1": 3, "west": 3}), (2, {"east-1": 5, "west": 1})]
)
def test_sleepers_are_spread_over_sites_as_far_as_those_have_cards(west_gpus, expected):
    nodes = at("east", "east-1"), at("east", "east-2"), at("west", "west", west_gpus)

    assert sleepers(stocked(*nodes, total=8)) == expected


def test_within_one_site_sleepers_stay_together():
    assert sleepers(stocked(at("east", "a"), at("east", "b"), total=8)) == {"a": 6}


def test_a_replica_on_a_node_with_no_site_stays_when_sites_join():
    cluster = Cluster(node("box"))
    cluster.run(service("chat", replicas=1))

    cluster.send(at("east", "a"), at("west", "b"))

    assert cluster.gpus("chat").keys() == {"box"}


@pytest.mark.parametrize("seed", range(60))
def test_replicas_settle_at_the_demand_whatever_the_sites(seed):
    random = Random(seed)
    sites = [random.choice([None, "east", "west", "north"]) for _ in range(6)]
    gpus = random.choice([1, 2, 4])
    nodes = [at(s, f"n{n}", gpus) if s else node(f"n{n}", gpus) for n, s in enumerate(sites)]
    cluster, offload = Cluster(nodes[0]), random.choice(["none", "torch"])
    cluster.run(service("chat", replicas="1..5", concurrency=1, offload=offload))
    for number in range(25):
        joined = random.choice(nodes)
        match random.choice(["join", "join", "drain", "tide", "forecast", "job", "wait"]):
            case "join":
                cluster.send(joined)
            case "drain" if joined.node in cluster.state.nodes:
                cluster.send(random.choice([Drain, Undrain])(joined.node))
            case "tide":
                cluster.demand("chat", random.randint(0, 5))
            case "forecast":
                cluster.send(Forecast(cluster.workload("chat").id, worst=random.randint(0, 5)))
            case "job":
                cluster.submit(job(f"j{number}", offload=random.choice(["none", "torch"])))
            case "wait":
                cluster.wait("10m")

    cluster.send(*nodes, *(Undrain(joined.node) for joined in nodes))
    cluster.send(Forecast(cluster.workload("chat").id))
    cluster.demand("chat", 0)
    cluster.wait("1d")

    assert sum(replica.stage == "running" for replica in cluster.allocations("chat")) == 1
