import pytest

from harness.core import Cluster, job, node
from tidelane.model.events import Drain, Undrain
from tidelane.model.states import Phase
from tidelane.model.units import HOUR, SECOND


def nodes(count, gpus=1):
    return [node(f"n{number}", gpus) for number in range(count)]


def racks(*sizes):
    return [
        node(f"r{rack}-{number}", labels={"rack": f"r{rack}", "site": "lab"})
        for rack, size in enumerate(sizes)
        for number in range(size)
    ]


def racks_of(cluster, name):
    return {node.split("-")[0] for node in cluster.gpus(name)}


def test_a_gang_uses_the_empty_node_and_evicts_once_for_the_other():
    cluster = Cluster(*nodes(2, gpus=8))
    cluster.run(job("low", gpus=8))

    cluster.submit(job("high", gpus=8, nodes=2, priority=9))

    assert cluster.evicted == ["low"]
    assert len(cluster.gpus("high")) == 2


def test_an_elastic_job_shrinks_by_just_what_is_needed_and_grows_back():
    cluster = Cluster(*nodes(11))
    cluster.run(job("elastic", nodes="1..11"))
    assert len(cluster.gpus("elastic")) == 11

    cluster.run(job("high", priority=9))
    assert len(cluster.gpus("elastic")) == 10

    cluster.finish("high")
    assert len(cluster.gpus("elastic")) == 11
    assert cluster.evicted == []


def test_an_elastic_job_gives_its_extra_nodes_to_equals_that_have_waited_a_minute():
    cluster = Cluster(*nodes(5))
    cluster.run(job("elastic", nodes="2..5"))
    cluster.submit(job("pair", nodes=2), job("late", nodes=2))
    cluster.submit(job("lower", priority=-1))
    assert cluster.running == {"elastic"}

    cluster.wait("1h")

    assert cluster.running == {"elastic", "pair"}
    assert len(cluster.gpus("elastic")) == 3
    assert cluster.evicted == []


def test_an_elastic_job_at_its_minimum_is_evicted_whole():
    cluster = Cluster(*nodes(3))
    cluster.run(job("elastic", nodes="2..3"))

    cluster.run(job("high", nodes=2, priority=9))

    assert cluster.evicted == ["elastic"]


def test_an_elastic_job_does_not_start_a_member_again_that_has_finished():
    cluster = Cluster(*nodes(2))
    cluster.run(job("elastic", nodes="1..2"))

    cluster.send(cluster._status(cluster.allocations("elastic")[1], Phase.EXITED, exit_code=0))

    assert len(cluster.gpus("elastic")) == 1


def test_a_victim_that_never_exits_is_given_up_on_and_its_gpus_stay_booked():
    cluster = Cluster(*nodes(2))
    cluster.run(job("stuck"), job("other", priority=1))
    cluster.ignoring.add("stuck")
    cluster.submit(job("high", priority=9))
    assert cluster.running == {"other"}

    cluster.wait("2m")

    assert cluster.running == {"high"}
    assert cluster.gpus("high").keys() != cluster.gpus("stuck").keys()


def test_a_drained_gang_holds_nothing_until_it_is_whole_again():
    cluster = Cluster(*nodes(4))
    cluster.run(job("gang", nodes=4))

    cluster.send(Drain("n3"))
    assert cluster.gpus("gang") == {}
    cluster.run(job("small"))
    cluster.send(Undrain("n3"))
    assert cluster.gpus("gang") == {}

    cluster.finish("small")
    assert len(cluster.gpus("gang")) == 4


def test_a_wide_job_starts_by_its_reserved_time_and_only_shorter_jobs_pass_it():
    cluster = Cluster(*nodes(4))
    cluster.run(job("first", max_duration="1h"))
    cluster.submit(job("wide", nodes=4))
    assert cluster.why("wide").expected_start_at == (cluster.now + HOUR) / SECOND

    cluster.submit(job("long", max_duration="2h"), job("short", max_duration="50m"), job("open"))
    assert cluster.running == {"first", "short"}
    assert "reserved for wide" in cluster.reason("long")
    assert "less than 1h" in cluster.why("long").remedies[0]

    cluster.wait("1h")
    assert cluster.running == {"wide"}


def test_a_wide_job_does_not_starve_among_jobs_without_time_limits():
    cluster = Cluster(*nodes(2))
    cluster.run(job("a"), job("b"))
    cluster.submit(job("wide", nodes=2), job("c"), job("d"))
    cluster.wait("11m")

    cluster.finish("a")
    cluster.finish("b")

    assert cluster.running == {"wide"}


def test_jobs_that_can_offload_fill_kept_nodes_and_then_step_aside():
    cluster = Cluster(*nodes(2))
    cluster.run(job("a"), job("b"))
    cluster.submit(job("wide", nodes=2), job("filler", offload="torch"))
    cluster.wait("11m")

    cluster.finish("a")
    assert cluster.running == {"b", "filler"}
    cluster.finish("b")
    cluster.wait("2m")

    assert cluster.running == {"wide"}
    assert cluster.state_of("filler") == "offloaded"


def test_two_gangs_each_keep_the_rack_that_was_emptied_for_them():
    cluster = Cluster(*racks(2, 2, 2))
    lows = [f"low{number}" for number in range(6)]
    cluster.run(*(job(name, gpus=8) for name in lows))
    cluster.ignoring.update(lows)

    cluster.submit(*(job(name, gpus=8, nodes=2, within="rack", priority=9) for name in "xy"))
    leaving = [name for name in lows if cluster.state_of(name) == "stopping"]
    for name in reversed(leaving):
        cluster.finish(name, 143, stopped=True)

    assert len(leaving) == len(cluster.evicted) == 4
    assert len(racks_of(cluster, "x")) == len(racks_of(cluster, "y")) == 1
    assert racks_of(cluster, "x") != racks_of(cluster, "y")


def test_a_gang_takes_the_smallest_rack_that_holds_it():
    cluster = Cluster(*racks(4, 1, 2))

    cluster.run(job("pair", gpus=8, nodes=2), job("four", gpus=8, nodes=4))

    assert racks_of(cluster, "pair") == {"r2"}
    assert racks_of(cluster, "four") == {"r0"}


def test_a_gang_that_no_rack_holds_spans_the_fewest_unless_it_may_not():
    cluster = Cluster(*racks(1, 3, 1, 2))

    cluster.submit(job("strict", gpus=8, nodes=5, within="rack"))
    cluster.run(job("easy", gpus=8, nodes=5, prefer_within="rack"))

    assert racks_of(cluster, "easy") == {"r1", "r3"}
    cluster.cancel("easy")
    assert "in one rack, and the largest has 3 open" in cluster.reason("strict")


def test_an_elastic_gang_grows_only_within_its_rack():
    cluster = Cluster(*racks(2, 2))

    cluster.run(job("elastic", gpus=8, nodes="1..4", within="rack"))

    assert len(cluster.gpus("elastic")) == 2
    assert len(racks_of(cluster, "elastic")) == 1


@pytest.mark.parametrize(("size", "singles", "priority"), [(2, 1, 0), (3, 2, 0), (2, 1, 1)])
def test_a_gang_spares_small_jobs_if_the_gang_that_it_must_evict_is_enough(size, singles, priority):
    cluster = Cluster(*(node(f"n{number}") for number in range(size + singles)))
    cluster.run(job("old", 8, nodes=size, priority=priority))
    cluster.run(*(job(f"single{number}", 8) for number in range(singles)))
    cluster.wait("1h")

    cluster.run(job("urgent", 8, nodes=size, priority=5))

    assert cluster.evicted == ["old"]


def behind_two_offloaded_gangs():
    """`wide` waits for `n0`, where small jobs run beside the leftovers of two gangs."""
    cluster = Cluster(*nodes(2, gpus=2))
    cluster.run(job("first", 2, nodes=2, offload="torch"))
    cluster.run(job("second", 2, nodes=2, offload="torch", priority=1))
    cluster.run(job("urgent", 2, priority=2, selector={"node": "n1"}))
    cluster.run(job("early", offload="torch"))
    cluster.submit(job("wide", 2), job("late", offload="torch"))
    cluster.submit(job("later", offload="torch"))
    cluster.finish("early")
    return cluster


def test_a_wide_job_waits_for_hours_before_it_evicts_those_that_cannot_step_aside():
    cluster = behind_two_offloaded_gangs()

    cluster.wait("5h")
    assert cluster.running == {"urgent", "late", "later"}
    assert cluster.evicted == []

    cluster.wait("80m")
    assert cluster.running == {"urgent", "wide"}
