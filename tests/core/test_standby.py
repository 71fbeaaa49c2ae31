from collections import Counter

import pytest

from harness.core import Cluster, node, service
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
