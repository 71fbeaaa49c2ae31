"""Many services in one cluster: shared cards, shortages, and making way for jobs."""

import pytest
from msgspec.structs import replace

from harness.core import Cluster, job, node, service
from tidelane.accounting.attribution import charges_of
from tidelane.model.forecasts import Forecast
from tidelane.model.states import Stage


def quiet(name, **fields):
    return service(name, **{"gpu_memory": "20GiB", "replicas": "1..2", **fields})


def on_demand(name, gpus=1, **fields):
    return service(name, gpus, **{"replicas": "0..8", "offload": "vllm", **fields})


def cards(cluster, *names):
    """Those that the services' running replicas are on."""
    replicas = [each for name in names for each in cluster.allocations(name)]
    return {(r.node, index) for r in replicas if r.stage is Stage.RUNNING for index in r.devices}


def test_quiet_models_share_a_card_before_a_job_is_preempted():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("train"))

    cluster.run(quiet("x"), quiet("y"), quiet("z"))

    assert len(cards(cluster, "x", "y", "z")) == 1
    assert cluster.evicted == []


def test_they_have_a_card_each_until_a_job_waits():
    cluster = Cluster(node("a", gpus=3))
    cluster.run(quiet("x"), quiet("y"), quiet("z"))
    cluster.wait("20m")
    assert len(cards(cluster, "x", "y", "z")) == 3

    cluster.submit(job("train", 2))
    cluster.wait("5m")

    assert len(cards(cluster, "x", "y", "z")) == 1
    assert cluster.running == {"x", "y", "z", "train"}


def test_a_job_that_waits_for_other_gpus_does_not_crowd_them():
    cluster = Cluster(node("a", gpus=3), node("b", gpus=1, model="L4"))
    cluster.run(job("hog", "L4:1"))
    cluster.run(*(quiet(name, gpu="H100:1") for name in "xy"))

    cluster.submit(job("waiting", "L4:1"))
    cluster.run(quiet("z", gpu="H100:1"))
    cluster.wait("30m")

    assert len(cards(cluster, "x", "y", "z")) == 3


def test_they_move_together_for_a_service_that_lacks_its_minimum():
    cluster = Cluster(node("a", gpus=2))
    cluster.ignoring = {"x", "y"}
    cluster.submit(quiet("x"), quiet("y"))
    cluster.wait("3m")
    cluster.ignoring = set()
    cluster.wait("1s")

    cluster.submit(quiet("solo", share_gpu=False))
    cluster.wait("2m")

    assert cluster.running == {"x", "y", "solo"}


@pytest.mark.parametrize("fields", [{"share_gpu": False}, {"gpu_memory": "61GiB"}])
def test_no_sharing_against_a_wish_or_beyond_the_memory(fields):
    for specs in ([quiet("x", **fields), quiet("y")], [quiet("y"), quiet("x", **fields)]):
        cluster = Cluster(node("a", gpus=1))

        cluster.submit(*specs)

        assert cluster.running == {specs[0]["name"]}


def test_a_busy_card_takes_no_newcomer():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("train"), quiet("x"))
    cluster.demand("x", 7)

    cluster.run(quiet("y"))

    assert len(cards(cluster, "x", "y")) == 2


def test_neighbours_are_parted_as_they_get_busy_and_neither_stops_serving():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("train"))
    cluster.run(quiet("x"), quiet("y"))
    cluster.ignoring = {"x", "y"}

    cluster.demand("x", 7)
    cluster.demand("y", 4)
    cluster.wait("30s")
    assert len(cards(cluster, "x")) == len(cards(cluster, "y")) == 1
    cluster.ignoring = set()
    cluster.wait("1m")

    assert len(cards(cluster, "x", "y")) == 2
    assert len(cluster.allocations("x")) == len(cluster.allocations("y")) == 1


UNPAUSABLE = [
    job("other", 0.5, tier="online"),
    job("other", 0.5, nodes=2),
    service("other", 0.5, replicas=1),
]


@pytest.mark.parametrize("other", UNPAUSABLE)
def test_work_that_cannot_be_paused_gets_no_time_on_a_shared_card(other):
    cluster = Cluster(node("a", gpus=1), node("b", gpus=1))
    cluster.run(quiet("x", replicas=2), quiet("y", replicas=2))

    cluster.submit(other)

    assert cluster.running == {"x", "y"}


def test_a_sleeper_does_not_wake_beside_work_that_cannot_be_paused():
    cluster = Cluster(node("a", gpus=1), node("b", gpus=1))
    cluster.submit(on_demand("x", gpu_memory="20GiB", replicas="0..1"), on_demand("y"))
    cluster.demand("x", 1)
    cluster.demand("x", 0)
    cluster.wait("20m")
    cluster.run(job("gang", 0.5, nodes=2))

    cluster.demand("x", 1)

    assert cluster.running == {"x"}


def test_short_bursts_do_not_part_them():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("train"))
    cluster.run(quiet("x"), quiet("y"))
    for name in "xy":
        cluster.demand(name, 0)

    for requests in (8, 0, 0, 0) * 5:
        for name in "xy":
            cluster.demand(name, requests)
        cluster.wait("10s")

    assert cluster.evicted == []


def test_an_idle_replica_gives_way_at_once_and_models_take_turns_by_sleeping():
    cluster = Cluster(node("a", gpus=1))
    cluster.submit(on_demand("x"), on_demand("y"))

    for wanted, idle in ("xy", "yx", "xy", "yx"):
        cluster.demand(idle, 0)
        cluster.demand(wanted, 1)
        assert cards(cluster, wanted)
        assert not cards(cluster, idle)

    assert sorted(cluster.noticed("started")) == ["x/0", "y/0"]


def test_it_gives_way_as_its_last_request_ends():
    cluster = Cluster(node("a", gpus=1))
    cluster.submit(on_demand("x"), on_demand("y"))
    cluster.demand("x", 1)
    cluster.demand("y", 1)

    cluster.demand("x", 0)

    assert cards(cluster, "y")


def test_a_replica_with_a_request_does_not_give_way_to_its_equal():
    cluster = Cluster(node("a", gpus=1))
    cluster.submit(on_demand("x"), on_demand("y"))
    cluster.demand("x", 1)

    cluster.demand("y", 8)
    cluster.wait("10m")

    assert cards(cluster, "x")
    assert cluster.noticed("started") == ["x/0"]


def test_a_shortage_gives_each_its_minimum_and_then_equal_shares():
    cluster = Cluster(node("a", gpus=8))
    cluster.submit(on_demand("x", replicas="2..8"), on_demand("y"), on_demand("wide", 2))

    for name in ("x", "y", "wide"):
        cluster.demand(name, 64)
    cluster.wait("1m")
    decided = len(cluster.timeline)
    cluster.wait("30m")

    assert [len(cards(cluster, name)) for name in ("x", "y", "wide")] == [4, 2, 2]
    assert len(cluster.timeline) == decided
    assert "first gets its minimum, and then a fair share" in cluster.why("y").reason


def test_a_higher_priority_is_not_shared_with():
    cluster = Cluster(node("a", gpus=4))
    cluster.submit(on_demand("x", priority=1), on_demand("y"))

    cluster.demand("x", 64)
    cluster.demand("y", 64)

    assert len(cards(cluster, "x")) == 4


def scattered(**fields):
    cluster = Cluster(node("a", gpus=4), node("b", gpus=4))
    cluster.run(job("early", 3), service("x", **fields))
    cluster.run(service("y", 2, **fields))
    cluster.finish("early")
    assert len({name for name, _ in cards(cluster, "x", "y")}) == 2
    cluster.submit(job("whole", 4))
    cluster.wait("5m")
    return cluster


def test_replicas_gather_so_that_a_job_gets_a_whole_node():
    assert scattered().running == {"x", "y", "whole"}


def test_a_replica_stays_at_its_site():
    cluster = Cluster(*(node(name, gpus=2, labels={"site": name}) for name in "ab"))
    cluster.submit(service("x", replicas=2), service("y", 0))

    cluster.submit(job("whole", 2))
    cluster.wait("30m")

    assert sorted(cluster.noticed("started")) == ["x/0", "x/1", "y/0"]


def test_a_service_that_is_never_preempted_is_not_moved_for_a_job():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(*(quiet(name, preemption="never") for name in "xy"), admin=True)

    cluster.submit(job("train"))
    cluster.wait("30m")

    assert cluster.running == {"x", "y"}


def test_host_memory_goes_to_the_sleeper_that_saves_most():
    cluster = Cluster(node("a", gpus=8, memory="300GiB"))
    cluster.submit(on_demand("many"), on_demand("only"))
    cluster.demand("many", 32)
    cluster.demand("many", 0)
    cluster.wait("10m")
    assert len(cluster.allocations("many")) == 4

    cluster.demand("only", 1)
    cluster.demand("only", 0)
    cluster.wait("10m")

    assert [replica.stage for replica in cluster.allocations("only")] == [Stage.OFFLOADED]
    assert len(cluster.allocations("many")) == 3


def test_a_shared_card_is_paid_for_once_and_split_by_memory():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(quiet("x"), quiet("y", gpu_memory="60GiB"))

    holdings = charges_of(cluster.state, "a", None).holdings

    assert {h.workload: h.milli for h in holdings if h.workload} == {"ada/x": 250, "ada/y": 750}


def test_sleepers_of_several_gpus_get_linked_devices():
    joined = node("a", gpus=6)
    links = tuple(tuple(9 * (abs(a - b) == 3) for b in range(6)) for a in range(6))
    cluster = Cluster(replace(joined, hardware=replace(joined.hardware, links=links)))
    cluster.submit(on_demand("x", 2))

    cluster.send(Forecast(cluster.workload("x").id, worst=3))

    assert sorted(r.devices for r in cluster.allocations("x")) == [(0, 3), (1, 4), (2, 5)]
