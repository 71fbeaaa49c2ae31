from harness.core import Cluster, job, node, service
from tidelane.core.preemption.cost import eviction_cost_ns
from tidelane.model.states import Phase
from tidelane.model.units import GIB, MINUTE, SECOND


def training(**facts):
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("train", offload="torch"))
    cluster.report("train", state_mib=32 * GIB, **facts)
    return cluster


def test_a_job_whose_steps_outlast_the_deadline_is_evicted_at_once():
    cluster = training(boundary_ns=20 * SECOND)

    cluster.submit(service("chat", deadline="10s"))

    assert (cluster.evicted, cluster.noticed("offloaded")) == (["train"], [])


def test_the_rung_closes_when_a_nodes_copies_prove_slower_than_the_deadline():
    cluster = training()
    for name in ("first", "second"):
        cluster.ignoring.add("train")
        cluster.submit(job(name, priority=9))
        cluster.report("train", Phase.OFFLOADED, copy_ns=16 * SECOND)
        cluster.ignoring.clear()
        cluster.finish(name)
        cluster.report("train", state_mib=32 * GIB)

    cluster.submit(service("chat", deadline="10s"))

    assert (cluster.evicted, cluster.noticed("offloaded")) == (["train"], ["train"] * 2)


def test_an_offload_that_is_late_falls_to_eviction_at_the_deadline():
    cluster = training()
    cluster.ignoring.add("train")
    cluster.submit(service("chat", deadline="3s"))

    cluster.wait("3s")
    cluster.ignoring.clear()
    cluster.send()

    assert cluster.evicted == ["train"]
    assert cluster.running == {"chat"}


def test_a_job_is_evicted_when_host_memory_has_no_room_for_its_state():
    cluster = Cluster(node("a", gpus=1, memory="16GiB"))
    cluster.run(job("train", offload="torch"))
    cluster.report("train", state_mib=32 * GIB)

    cluster.submit(service("chat"))

    assert cluster.evicted == ["train"]


def test_pinned_buffers_are_booked_while_the_job_runs_and_only_once_when_it_offloads():
    cluster = Cluster(node("a", gpus=1, memory="48GiB"))
    cluster.run(job("train", offload="torch"))
    cluster.report("train", state_mib=32 * GIB, pinned_mib=32 * GIB)

    cluster.submit(job("hungry", gpu=0, memory="20GiB"))
    assert cluster.running == {"train"}
    cluster.submit(service("chat"))

    assert (cluster.evicted, cluster.noticed("offloaded")) == ([], ["train"])


def test_the_drivers_offload_on_several_gpus_is_applied_with_a_warning():
    cluster = Cluster(node("a"), node("b"))
    sizes = {"one": {}, "two": {"gpus": 2}, "gang": {"nodes": "1..2"}}

    results = cluster.submit(*(job(n, offload="driver", **size) for n, size in sizes.items()))

    assert [result.name for result in results if result.warnings] == ["two", "gang"]


def test_time_spent_offloaded_is_not_counted_as_work_that_an_eviction_loses():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("waited", offload="torch"))
    cluster.wait("1m")
    cluster.run(job("worked", priority=1))
    cluster.run(job("urgent", priority=2))
    cluster.wait("10m")
    cluster.finish("urgent")
    costs = {
        name: eviction_cost_ns(cluster.state, cluster.allocations(name)[0], 1)
        for name in cluster.running
    }

    assert costs["worked"] - costs["waited"] == 9 * MINUTE
