import pytest
from msgspec.structs import replace

from harness.core import Cluster, job, node, service
from tidelane.model.errors import Refused
from tidelane.model.events import Measured
from tidelane.model.hardware import Device, DeviceLink
from tidelane.model.reports import DeviceLoad, Load
from tidelane.model.units import GIB, SECOND


def altered(joined, index, **facts):
    devices = list(joined.hardware.devices)
    devices[index] = replace(devices[index], **facts)
    return replace(joined, hardware=replace(joined.hardware, devices=tuple(devices)))


def linked(*groups):
    """NVLink within each group of GPUs, and nothing better than the system bus between them."""
    count = sum(map(len, groups))
    together = {(a, b) for group in groups for a in group for b in group}
    return [
        [int(DeviceLink.NVLINK) * ((a, b) in together) for b in range(count)] for a in range(count)
    ]


def test_too_many_gpus_for_any_node_is_refused_but_waits_while_no_node_is_known():
    with pytest.raises(Refused, match=r"no node has 9 GPUs \(the most is 8\)"):
        Cluster(node("a")).submit(job("big", gpus=9))

    cluster = Cluster()
    cluster.submit(job("big", gpus=9))
    assert cluster.reason("big") == "no node has joined yet"

    cluster.send(node("a"))
    cluster.wait("1h")
    cluster.run(job("small"))


def test_a_job_goes_around_a_foreign_process():
    cluster = Cluster(altered(node("a", gpus=2, model="L4"), 0, foreign_mib=20 * GIB))

    cluster.run(job("ten", gpus=0, gpu_memory="10GiB"))

    assert cluster.gpus("ten") == {"a": [1]}


def test_a_job_goes_around_a_gpu_that_something_else_keeps_busy():
    cluster = Cluster(node("a", gpus=2))
    cluster.wait("10s")
    cluster.send(Measured("a", devices=(DeviceLoad(busy_milli=900), DeviceLoad())))

    cluster.run(job("train"))

    assert cluster.gpus("train") == {"a": [1]}


def test_a_pair_gets_linked_gpus_and_singles_break_as_few_pairs_as_they_can():
    cluster = Cluster(node("a", gpus=6, links=linked([0, 3], [1, 4], [2, 5])))

    cluster.run(job("one"), job("pair", gpus=2), job("two"), job("last", gpus=2))

    pairs = [cluster.gpus("pair")["a"], cluster.gpus("last")["a"]]
    assert all(pair in ([0, 3], [1, 4], [2, 5]) for pair in pairs)


def test_without_links_a_group_stays_on_one_numa_node():
    joined = altered(altered(node("a", gpus=4), 1, numa=1), 3, numa=1)
    cluster = Cluster(joined)

    cluster.run(job("pair", gpus=2))

    assert cluster.gpus("pair") == {"a": [0, 2]}


def test_sixteen_gpus_are_split_along_their_islands():
    cluster = Cluster(node("a", gpus=16, links=linked(range(0, 16, 2), range(1, 16, 2))))

    cluster.run(job("eight", gpus=8))

    assert cluster.gpus("eight") == {"a": list(range(0, 16, 2))}


def test_small_jobs_fill_one_node_and_leave_the_other_whole():
    cluster = Cluster(node("a"), node("b"))

    for number in range(4):
        cluster.run(job(f"half{number}", gpus=0.5), job(f"one{number}"))

    cluster.run(job("whole", gpus=8))


def test_a_fraction_leaves_a_hole_that_past_requests_would_fill():
    cluster = Cluster(node("a", gpus=2))
    for number in range(20):
        cluster.run(job(f"past{number}", gpus=0.5))
        cluster.finish(f"past{number}")
    cluster.run(job("half", gpus=0.5), job("most", gpus=0.6))

    cluster.run(job("tenth", gpus=0.1))

    assert cluster.gpus("tenth") == cluster.gpus("most")


def test_a_job_that_takes_any_model_leaves_the_one_that_others_need():
    cluster = Cluster(node("rare", gpus=1), *(node(f"l{n}", gpus=1, model="L4") for n in range(4)))
    cluster.run(job("picky", gpus="H100:1"))
    cluster.finish("picky")

    cluster.run(job("easy"))

    assert "rare" not in cluster.gpus("easy")


def test_a_mig_slice_goes_only_to_work_that_asks_for_it():
    joined = node("a", gpus=1)
    devices = (Device("NVIDIA H100 MIG 1g.10gb", 10 * GIB), *joined.hardware.devices)
    cluster = Cluster(replace(joined, hardware=replace(joined.hardware, devices=devices)))

    cluster.submit(job("first"), job("second"), job("sliced", gpus="1g.10gb:1"))

    assert cluster.running == {"first", "sliced"}


def test_a_named_resource_is_booked():
    cluster = Cluster(node("a"), node("q", resources={"qpu": 1}))

    cluster.submit(*(job(name, resources={"qpu": 1}) for name in ("first", "second")))

    assert cluster.gpus("first").keys() == {"q"}
    assert cluster.reason("second").startswith("it needs qpu 1; the most left")


def test_a_replica_takes_an_idle_gpu_and_else_sits_beside_the_smallest_job():
    cluster = Cluster(node("a", gpus=4))
    cluster.run(job("pair", gpus=2, gpu_memory="30GiB"), job("single", gpu_memory="30GiB"))

    cluster.run(service("chat", gpu_memory="40GiB", replicas=2))

    assert [a.devices for a in cluster.allocations("chat")] == [(3,), (2,)]


def test_a_small_job_sits_beside_a_replica_only_when_every_card_is_wanted():
    roomy, tight = Cluster(node("a", gpus=3)), Cluster(node("a", gpus=2))
    for cluster in (roomy, tight):
        cluster.run(service("chat", gpu_memory="40GiB"))
        cluster.run(job("small", gpu_memory="30GiB"), job("large"))

    assert roomy.gpus("small") != roomy.gpus("chat")
    assert tight.gpus("small") == tight.gpus("chat")


def fragmented():
    """Two nodes of two GPUs with one job on each."""
    cluster = Cluster(node("a", gpus=2), node("b", gpus=2))
    cluster.run(job("old"), job("gap"))
    cluster.wait("1h")
    cluster.run(job("young"))
    cluster.finish("gap")
    return cluster


def test_the_cheapest_job_moves_to_open_a_node():
    cluster = fragmented()

    cluster.submit(job("pair", gpus=2))
    assert "2 are free, but at most 1 on one node" in cluster.reason("pair")
    cluster.wait("2m")

    assert cluster.running == {"old", "young", "pair"}
    assert cluster.evicted == ["young"]
    assert "moved to make room for pair" in {notice.reason for notice in cluster.timeline}


def test_nothing_moves_that_would_not_fit_again():
    cluster = Cluster(node("a", gpus=2, cpu=8), node("b", gpus=2, cpu=8))
    cluster.run(job("x", cpu=6), job("y", cpu=6))

    cluster.submit(job("pair", gpus=2))
    cluster.wait("1h")

    assert cluster.evicted == []


def test_nothing_moves_beyond_its_queues_budget():
    cluster = fragmented()

    cluster.submit({"type": "queue", "name": "default", "moves_per_hour": 0}, job("pair", gpus=2))
    cluster.wait("1h")

    assert cluster.evicted == []


def test_a_job_leaves_a_failing_gpu():
    joined = node("a", gpus=2)
    cluster = Cluster(joined)
    cluster.run(job("train"))

    cluster.send(altered(joined, 0, fault="uncorrectable memory errors"))

    assert cluster.gpus("train") == {"a": [1]}


def test_one_of_two_jobs_leaves_an_overloaded_gpu():
    cluster = Cluster(node("a", gpus=2))
    cluster.run(job("x", gpus=0.5), job("y", gpus=0.5))

    for _ in range(7):
        cluster.send(Measured("a", devices=(DeviceLoad(busy_milli=1000), DeviceLoad())))
        cluster.wait("1m")

    assert (cluster.gpus("x"), cluster.gpus("y")) == ({"a": [0]}, {"a": [1]})


def test_a_job_that_requests_keep_paused_moves_to_an_idle_gpu():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(service("chat", gpu_memory="40GiB"), job("train", gpu_memory="30GiB"))
    cluster.send(node("b", gpus=1))
    paused = cluster.allocations("train")[0].id

    for minute in range(8):
        cluster.send(Measured("a", (Load(paused, paused_ns=minute * 59 * SECOND),)))
        cluster.wait("1m")

    assert cluster.gpus("train") == {"b": [0]}


def test_a_job_that_is_suspended_for_long_moves_to_a_free_gpu():
    cluster = Cluster(node("a", gpus=1))
    cluster.run(job("train", offload="torch"))
    cluster.run(service("chat"))
    cluster.send(node("b", gpus=1))
    assert cluster.state_of("train") == "offloaded"

    cluster.wait("20m")

    assert cluster.gpus("train") == {"b": [0]}


def test_a_node_spec_that_contradicts_its_agent_gets_a_warning():
    cluster = Cluster(node("dgx-0", gpus=4), node("other", gpus=2))
    spec = {"type": "node", "name": "dgx", "count": 2}

    [right] = cluster.submit(spec | {"gpu": "H100:4"})
    [wrong] = cluster.submit(spec | {"gpu": "H100:8"})

    assert right.warnings == []
    assert "the agent of dgx-0 reports H100:4" in wrong.warnings[0]
