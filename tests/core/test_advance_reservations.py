import pytest

from harness.core import Cluster, job, node, queue, service
from tidelane.core.queries import ready_replicas, reservation_views
from tidelane.model.errors import Refused
from tidelane.model.events import Drain, NodeGone, NodeSilent, SetHeld, Undeclare, Undrain
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import HOUR, NEVER, SECOND


def reservation(name="repair", start="2h", lasts="1h", **fields):
    return {"type": "reservation", "name": name, "from": start, "lasts": lasts, **fields}


def maintenance(*nodes, **fields):
    return reservation(node_list=nodes, **fields)


def view(cluster, name="repair"):
    return next(each for each in reservation_views(cluster.state) if each.name == name)


def work_on(cluster, name):
    there = cluster.state.node_infos[name].allocations.values()
    return sorted(cluster.state.workloads[each.workload].name for each in there)


def checkpoint(cluster, name):
    cluster.report(name, saved_ns=cluster.now)


def test_maintenance_empties_its_node_closes_it_and_gives_it_back():
    cluster = Cluster(node("a"))
    cluster.submit(maintenance("a", reason="new fans"))
    cluster.run(job("train", grace="2m"))
    assert view(cluster).to_leave == ["train"]
    assert "has to leave within 1h58m" in cluster.why("train").reason

    cluster.wait("1h57m")
    assert cluster.running == {"train"}
    cluster.wait("1m")
    assert cluster.evicted == ["train"]
    assert not work_on(cluster, "a")

    cluster.wait("32m")
    assert cluster.state.nodes["a"].closed == "maintenance repair (new fans)"
    assert "kept for maintenance repair (new fans), which ends in 30m" in cluster.reason("train")
    with pytest.raises(Refused, match="delete reservation"):
        cluster.send(Undrain("a"))

    cluster.wait("30m")
    assert cluster.running == {"train"}
    assert view(cluster).state == "ended"
    assert cluster.workload("train").failures == 0
    assert cluster.engine.next_step_ns == NEVER


def test_work_that_cannot_give_way_starts_only_if_it_ends_in_time():
    cluster = Cluster(node("a"))
    cluster.submit(maintenance("a"))
    limits = {"endless": None, "long": "3h", "short": "1h"}

    cluster.submit(
        *(job(name, preemption="never", max_duration=limit) for name, limit in limits.items()),
        admin=True,
    )

    assert cluster.running == {"short"}
    assert "which begins in 2h" in cluster.reason("long")
    assert "Set max_duration to less than 1h58m" in cluster.why("long").remedies[0]


def test_work_takes_a_node_that_it_would_have_to_leave_only_when_no_other_has_room():
    cluster = Cluster(node("a", gpus=2), node("b", gpus=2))
    cluster.submit(maintenance("a"))

    cluster.run(job("first", gpus=2), job("second", gpus=2))

    assert work_on(cluster, "b") == ["first"]
    assert work_on(cluster, "a") == ["second"]


@pytest.mark.parametrize("moves_per_hour", [10, 0])
def test_a_job_moves_just_after_the_last_checkpoint_that_it_has_time_for(moves_per_hour):
    cluster = Cluster(node("a"))
    cluster.submit(queue("default", moves_per_hour=moves_per_hour))
    cluster.run(job("train"))
    cluster.send(node("b"))
    cluster.submit(maintenance("a"))

    cluster.wait("50m")
    checkpoint(cluster, "train")
    assert work_on(cluster, "a") == ["train"]
    cluster.wait("50m")
    cluster.restart()
    checkpoint(cluster, "train")

    assert work_on(cluster, "b") == ["train"]
    assert [e.lost_gpu_ns for e in cluster.timeline if e.event == "evicted"] == [0]


def test_a_gang_frees_its_other_nodes_at_its_last_checkpoint_if_work_waits():
    cluster = Cluster(node("a"), node("b"))
    cluster.run(job("gang", gpus=8, nodes=2))
    cluster.submit(maintenance("a"), job("waiting", gpus=8))

    cluster.wait("90m")
    checkpoint(cluster, "gang")

    assert cluster.evicted == ["gang"]
    assert cluster.running == {"waiting"}


def test_an_elastic_job_gives_up_only_the_reserved_node():
    cluster = Cluster(node("a"), node("b"))
    cluster.run(job("elastic", gpus=8, nodes="1..2"))
    first, second = (member.node for member in cluster.allocations("elastic"))
    cluster.submit(maintenance(second))

    cluster.wait("2h")
    assert list(cluster.gpus("elastic")) == [first]
    assert not cluster.evicted
    cluster.wait("1h")
    assert len(cluster.gpus("elastic")) == 2


def test_paused_offloaded_and_sleeping_work_leaves_too():
    cluster = Cluster(node("a", gpus=3))
    cluster.submit(service("chat", replicas="0..1", offload="torch", concurrency=1))
    cluster.demand("chat", 1)
    cluster.demand("chat", 0)
    cluster.wait("20m")
    cluster.run(job("paused"), job("offloaded", gpus=2, offload="torch"))
    cluster.send(SetHeld(cluster.workload("paused").id, True))
    cluster.run(job("urgent", gpus=2, priority=5))
    assert sorted(a.stage for a in cluster.state.allocations.values()) == [
        "held", "offloaded", "offloaded", "running",
    ]  # fmt: skip

    cluster.submit(maintenance("a", start="40m"))
    cluster.wait("40m")

    assert not work_on(cluster, "a")


@pytest.mark.parametrize("start", ["2h", "0s"])
def test_a_replica_serves_until_its_successor_is_ready(start):
    cluster = Cluster(node("a"))
    cluster.run(service("chat"))
    cluster.send(node("b"))
    cluster.ignoring.add("chat")
    cluster.submit(maintenance("a", start=start))

    while not work_on(cluster, "b"):
        cluster.wait("1m")
    cluster.wait("5m")
    assert [r.node for r in ready_replicas(cluster.state, cluster.workload("chat").id)] == ["a"]

    cluster.ignoring.clear()
    cluster.send()
    assert not work_on(cluster, "a")
    assert cluster.running == {"chat"}


def test_a_replica_with_nowhere_to_go_serves_as_long_as_it_can_and_is_gone_in_time():
    cluster = Cluster(node("a"))
    cluster.run(service("chat"))
    cluster.submit(maintenance("a"))
    cluster.wait("1h58m")
    assert cluster.running == {"chat"}

    cluster.ignoring.add("chat")
    cluster.wait("1m")
    [replica] = cluster.allocations("chat")
    assert replica.since_ns + replica.kill_after_ns < SECOND + 2 * HOUR

    cluster.ignoring.clear()
    cluster.wait("1h1m")
    assert cluster.running == {"chat"}


def test_a_queue_has_its_gpus_on_time_and_to_itself():
    cluster = Cluster(node("a"), node("b"), node("c"))
    cluster.submit(queue("lab"), queue("paper", parent="lab"))
    cluster.submit(reservation("deadline", gpu=16, queue="lab"))
    kept = view(cluster, "deadline").nodes
    cluster.run(*(job(f"other{n}", gpus=8, priority=9) for n in range(3)))
    cluster.submit(job("run", gpus=4, nodes=2, queue="paper", begin="2h"))

    cluster.wait("2h")
    assert sorted(cluster.gpus("run")) == kept
    assert len(cluster.evicted) == 2
    cluster.submit(job("small", priority=9), service("chat", gpus=1))
    assert all(work_on(cluster, name) == ["run"] for name in kept)

    cluster.cancel("chat")
    cluster.cancel("small")
    cluster.wait("1h")
    assert {"other0", "other1", "other2"} <= cluster.running


def test_a_queue_fills_its_reserved_nodes_before_the_shared_ones():
    cluster = Cluster(node("a"), node("b"))
    cluster.run(job("other"))
    cluster.submit(queue("lab"), reservation(start="0s", gpu=8, queue="lab"))

    cluster.run(job("own", queue="lab"))

    assert list(cluster.gpus("own")) == view(cluster).nodes != list(cluster.gpus("other"))


def test_a_count_of_gpus_follows_nodes_that_die_drain_join_or_are_repaired():
    cluster = Cluster(node("a"), node("b"), node("c"), node("l4", model="L4"))
    cluster.submit(queue("lab"), reservation("kept", gpu="H100:8", queue="lab"))
    assert view(cluster, "kept").nodes == ["a"]

    cluster.send(NodeSilent("a"))
    assert view(cluster, "kept").nodes == ["a"]
    cluster.wait("1m")
    assert view(cluster, "kept").nodes == ["b"]
    cluster.send(Drain("b"))
    assert view(cluster, "kept").nodes == ["c"]
    [applied] = cluster.submit(maintenance("c", start="150m"))
    assert "takes nodes from reservation kept" in applied.warnings[0]
    assert view(cluster, "kept").missing_gpus == 8
    cluster.send(node("d"))
    assert view(cluster, "kept").nodes == ["d"]


def test_maintenance_is_not_blamed_for_gpus_that_it_does_not_take():
    cluster = Cluster(node("a"), node("b", model="A100"))
    cluster.submit(queue("lab"), maintenance("a"))

    [applied] = cluster.submit(reservation("kept", gpu="A100:16", queue="lab"))

    assert list(applied.warnings) == [
        "kept has only 8 GPUs. It takes more as nodes join or reopen."
    ]


def test_a_node_that_joins_or_comes_back_during_maintenance_is_closed():
    rack = {"rack": "r1"}
    cluster = Cluster(node("a", labels=rack))
    cluster.submit(reservation(start="0s", selector=rack), job("train"))

    cluster.send(NodeGone("a", "reinstalled"))
    cluster.send(node("a", labels=rack), node("b", labels=rack))

    assert not cluster.running
    assert view(cluster).nodes == ["a", "b"]


def test_a_drain_outlasts_maintenance_and_an_undrain_does_not_end_it():
    cluster = Cluster(node("a"), node("b"))
    cluster.submit(reservation(start="0s", selector={}))
    cluster.send(Drain("a"), Drain("b"))

    cluster.send(Undrain("b"))
    assert cluster.state.nodes["b"].closed_by == "maintenance"
    cluster.wait("1h")
    assert [each.closed for each in cluster.state.nodes.values()] == ["drained", ""]


def test_two_queues_cannot_have_the_same_node_at_the_same_time():
    cluster = Cluster(node("a"), node("b"))
    cluster.submit(queue("lab"), queue("ops"), reservation("first", gpu=8, queue="lab"))

    cluster.submit(reservation("named", node_list=["a"], queue="ops"))
    assert view(cluster, "first").nodes == ["b"]
    for fields in ({"gpu": 8}, {"node_list": ["a"]}, {"node_list": ["b"]}):
        with pytest.raises(Refused, match="needs the same nodes"):
            cluster.submit(reservation("third", start="150m", queue="ops", **fields))
    cluster.submit(reservation("third", start="3h", gpu=16, queue="ops"))

    assert view(cluster, "third").nodes == ["a", "b"]


def test_an_edit_keeps_the_start_unless_it_changes_from():
    cluster = Cluster(node("a"))
    cluster.submit(maintenance("a"))
    starts_at = view(cluster).starts_at
    cluster.wait("10m")

    cluster.submit(maintenance("a", lasts="5h"))
    assert (view(cluster).starts_at, view(cluster).ends_at) == (starts_at, starts_at + 5 * 3600)
    cluster.submit(maintenance("a", start="3h"))
    assert view(cluster).starts_at == (cluster.now + 3 * HOUR) / SECOND


@pytest.mark.parametrize("how", ["deleted", "postponed"])
def test_work_stays_when_a_reservation_is_called_off(how):
    cluster = Cluster(node("a"))
    cluster.run(job("train"), service("chat"))
    cluster.submit(maintenance("a"))
    cluster.wait("1h50m")
    before = set(cluster.state.allocations)

    if how == "deleted":
        cluster.send(Undeclare("reservation", "repair"))
    else:
        cluster.submit(maintenance("a", start="7d"))
    cluster.wait("2h")

    assert set(cluster.state.allocations) == before
    assert not cluster.state.missing_replicas


def test_a_restart_during_maintenance_still_ends_it():
    cluster = Cluster(node("a"))
    cluster.submit(maintenance("a", start="0s"), job("train"))

    cluster.now += 2 * HOUR
    cluster.restart()

    assert cluster.running == {"train"}


def test_applying_says_what_will_be_stopped_against_its_spec_or_in_a_hurry():
    cluster = Cluster(node("a"))
    cluster.run(job("pinned", preemption="never"), admin=True)

    [applied] = cluster.submit(maintenance("a", start="5s"), dry_run=True)

    assert [warning.endswith(": pinned.") for warning in applied.warnings] == [True, True]
    assert cluster.running == {"pinned"}
    assert not reservation_views(cluster.state)


def test_a_reservation_needs_its_queue_and_is_pruned_before_it():
    cluster = Cluster(node("a"))
    with pytest.raises(Refused, match='there is no queue "lab"'):
        cluster.submit(reservation(gpu=8, queue="lab"))
    cluster.submit(reservation(gpu=8, queue="lab"), queue("lab"))
    with pytest.raises(Refused, match="has the reservation repair"):
        cluster.send(Undeclare("queue", "lab"))

    cluster.submit(queue("other"), prune=True, admin=True)

    assert list(cluster.state.declarations) == ["queue/other"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "say what it keeps"),
        ({"gpu": 0.5}, "whole GPUs"),
        ({"gpu": 8, "from": "soon"}, "from: 'soon' is neither a delay nor a time"),
        ({"gpu": 8, "form": "2h"}, '"from"'),
        ({"gpu": 8, "from_": "2h"}, "no such field"),
        ({"gpu": 8, "lasts": "0s"}, "lasts"),
    ],
)
def test_a_bad_spec_is_refused(fields, words):
    with pytest.raises(Refused, match=words):
        parse_spec(reservation(**fields))
