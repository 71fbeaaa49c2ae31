from msgspec.structs import replace

from harness.core import Cluster, job, node, service
from tidelane.core.queries import drain_plan
from tidelane.model.events import Drain, NodeSilent, SetHeld, Undrain
from tidelane.model.reports import Contact
from tidelane.model.units import HOUR


def test_the_plan_says_what_each_workload_would_lose():
    cluster = Cluster(node("a"), node("b"))
    on_a = {"selector": {"node": "a"}}
    cluster.run(job("gang", gpus=2, nodes=2), job("paused", **on_a), service("chat", **on_a))
    cluster.run(job("pinned", preemption="never", max_duration="90m", **on_a), admin=True)
    cluster.wait("30m")
    cluster.report("gang", saved_ns=cluster.now)
    cluster.send(SetHeld(cluster.workload("paused").id, True))
    cluster.wait("30m")

    plan = drain_plan(cluster.state, "a", cluster.now, cluster.now)
    later = drain_plan(cluster.state, "a", cluster.now, cluster.now + HOUR)

    assert [(e.name, e.action, e.unsaved_gpu_hours) for e in plan.effects] == [
        ("gang", "evicted", 2), ("pinned", "evicted", 1), ("paused", "evicted", 0.5),
        ("chat", "replaced", 0),
    ]  # fmt: skip
    assert 'it says "preemption: never"' in plan.effects[1].notes
    assert "its owner has paused it" in plan.effects[2].notes
    assert (plan.unsaved_gpu_hours, later.unsaved_gpu_hours) == (3.5, 2.5)


def test_with_a_deadline_work_goes_on_until_its_last_checkpoint_or_its_grace():
    cluster = Cluster(node("a"))
    cluster.run(job("saves"), job("never-saves", grace="1m"), job("ends"))
    cluster.send(node("b"), Drain("a", "bad fan", within_ns=HOUR))
    cluster.run(job("new"))
    assert list(cluster.gpus("new")) == ["b"]

    cluster.wait("40m")
    cluster.finish("ends")
    cluster.report("saves", saved_ns=cluster.now)
    cluster.restart()
    cluster.wait("18m")
    assert cluster.evicted == ["saves"]
    cluster.wait("1m")

    assert cluster.evicted == ["saves", "never-saves"]
    assert cluster.workload("never-saves").note == "its node a was drained: bad fan"


def test_with_a_deadline_a_replica_that_has_nowhere_to_go_serves_until_then():
    cluster = Cluster(node("a"))
    cluster.run(service("chat"))
    cluster.send(Drain("a", within_ns=HOUR))

    cluster.wait("58m")
    assert cluster.running == {"chat"}
    cluster.wait("2m")
    assert not cluster.state.allocations


def test_a_silent_nodes_job_is_evicted_only_if_the_node_returns_drained():
    cluster = Cluster(node("a"))
    cluster.run(job("train"))

    cluster.send(NodeSilent("a"), Drain("a"))
    cluster.send(Undrain("a"))
    cluster.send(node("a"))
    assert cluster.running == {"train"}
    assert not cluster.evicted

    cluster.send(NodeSilent("a"), Drain("a"))
    cluster.send(node("a"))
    assert cluster.evicted == ["train"]


def test_a_node_that_is_reinstalled_stays_drained():
    cluster = Cluster(node("a"))
    cluster.send(Drain("a", "new disk"), NodeSilent("a"))
    cluster.submit(job("train"))

    cluster.send(replace(node("a"), contact=Contact(instance="reinstalled")))

    assert cluster.state.nodes["a"].closed == "drained: new disk"
    assert not cluster.running
    cluster.send(Undrain("a"))
    assert cluster.running == {"train"}


def test_a_job_that_exits_first_does_not_take_the_room_of_a_higher_one_that_is_still_saving():
    cluster = Cluster(node("a", gpus=4))
    cluster.run(job("high", gpus=2, priority=5), job("low", gpus=2))
    cluster.send(node("b", gpus=2))
    cluster.ignoring.add("high")

    cluster.send(Drain("a"))
    cluster.ignoring.clear()
    cluster.send()

    assert sorted(cluster.evicted) == ["high", "low"]
    assert cluster.running == {"high"}
