from msgspec.structs import replace

from harness.cloud import Cloud, pool
from harness.core import job, node, service
from tidelane.model.events import Drain, NodeSilent, Undeclare
from tidelane.model.fleet import Instance, InstanceState, Offer, Requested, ReturnFailed
from tidelane.model.units import HOUR, MINUTE


def renting(spec=None, **fields):
    """A cloud whose one rented node runs the job `train`."""
    cloud = Cloud()
    cloud.add(spec or pool("burst", price=2))
    cloud.submit(job("train", gpus=8, **fields))
    cloud.boot()
    return cloud, cloud.machines()[0]


def lab(count, **fields):
    names = [f"h{n}" for n in range(count)]
    cloud = Cloud(*map(node, names))
    cloud.instances["lab"] = {name: Instance(name, InstanceState.HELD) for name in names}
    spec = pool("lab", "hosts", nodes=None, bmc=dict.fromkeys(names, "ipmi://bmc"), **fields)
    cloud.add(spec, *(Offer(name, nodes=(name,)) for name in names))
    return cloud


def test_an_instance_whose_creation_seemed_to_fail_is_adopted_when_it_shows():
    """Case 18."""
    cloud = Cloud()
    cloud.add(pool("burst"))
    cloud.submit(job("train", gpus=8))
    (machine,) = cloud.machines()

    cloud.restart()
    cloud.send(Requested("burst", (machine.id,), 2 * MINUTE, "timed out"))
    cloud.list_instances()
    cloud.wait("1m")
    cloud.instances["burst"][machine.id] = Instance(machine.id, InstanceState.HELD)
    cloud.boot()

    assert [m.id for m in cloud.machines()] == [machine.id]
    assert cloud.running == {"train"}


def test_an_instance_without_a_record_is_ended():
    """Case 18."""
    cloud = Cloud()
    cloud.add(pool("burst"))

    cloud.instances["burst"]["stray"] = Instance("stray", InstanceState.HELD, "i-1")
    cloud.list_instances()

    assert [(m.handle, m.stage) for m in cloud.machines()] == [("i-1", "returning")]


def test_a_job_cancelled_while_its_instance_is_created_leaves_none():
    """Case 19."""
    cloud = Cloud()
    cloud.add(pool("burst", idle_timeout="10m"))
    cloud.submit(job("train"))

    cloud.cancel("train")
    cloud.wait("4m")
    cloud.boot()
    cloud.wait("10m")
    cloud.take_back()

    assert not cloud.machines()
    assert not cloud.instances["burst"]


def test_a_machine_that_will_not_end_keeps_costing_and_counting():
    """Case 20."""
    cloud, machine = renting(pool("burst", price=2, nodes="0..1"))
    cloud.finish("train")
    cloud.wait("11m")
    cloud.submit(job("next"))

    for _ in range(5):
        cloud.send(ReturnFailed("burst", (machine.id,), "it is protected"))
        cloud.list_instances()

    view = cloud.view("burst")
    assert [(m.state, m.reason) for m in view.machines] == [("terminating", "it is protected")]
    assert view.hourly_cost == 16
    cloud.take_back()
    assert [m.stage for m in cloud.machines()] == ["requested"]


def test_a_job_that_arrives_as_the_idle_timer_ends_keeps_the_node():
    """Case 21."""
    cloud, machine = renting()
    cloud.finish("train")

    cloud.now += 10 * MINUTE
    cloud.submit(job("next"))
    cloud.wait("1m")

    assert list(cloud.gpus("next")) == [machine.id]


def test_a_job_that_arrives_just_after_finds_the_node_closed():
    """Case 21."""
    cloud, _ = renting()
    cloud.finish("train")
    cloud.wait("10m")

    cloud.submit(job("next"))

    assert cloud.state_of("next") == "pending"
    assert [m.stage for m in cloud.machines()] == ["returning", "requested"]


def test_a_vanished_spot_node_requeues_its_job_only_once_that_is_confirmed():
    """Case 22."""
    cloud, machine = renting()

    cloud.send(NodeSilent(machine.id))
    cloud.wait("5m")
    assert cloud.state_of("train") == "lost"
    cloud.vanish(machine)

    assert cloud.state_of("train") == "pending"
    assert cloud.view("burst").hourly_cost == 0


def test_a_node_that_wakes_too_slowly_is_passed_over_and_tried_again_later():
    """Case 23."""
    cloud = lab(2, start_timeout="5m")
    cloud.wait("11m")
    cloud.take_back()
    cloud.submit(job("train", gpus=8))
    cloud.grant()
    (slow,) = cloud.machines()

    cloud.wait("5m1s")
    assert "was not there after 5m" in cloud.view("lab").reason
    cloud.boot()
    cloud.take_back()
    assert cloud.running == {"train"}
    assert slow.id not in cloud.gpus("train")

    cloud.submit(job("more", gpus=8))
    cloud.wait("1m")
    assert [m.id for m in cloud.machines("requested")] == [slow.id]


def test_a_spot_notice_stops_the_job_and_gets_it_another_node():
    cloud, machine = renting()

    cloud.instances["burst"][machine.id] = Instance(
        machine.id, InstanceState.ENDING, note="given a notice"
    )
    cloud.list_instances()
    cloud.wait("1m")

    assert cloud.evicted == ["train"]
    assert [m.stage for m in cloud.machines()] == ["returning", "requested"]


def test_an_instance_that_is_gone_while_its_agent_responds_does_not_run_the_job_twice():
    cloud, machine = renting()
    cloud.ignoring.add("train")

    del cloud.instances["burst"][machine.id]
    cloud.list_instances()

    assert cloud.state_of("train") == "stopping"


def test_a_job_is_stopped_in_time_to_save_before_its_node_expires():
    cloud = Cloud()
    cloud.add(pool("batch", "slurm", max_duration="1h"))
    cloud.submit(job("train", grace="5m"))
    cloud.boot(duration_ns=HOUR)

    cloud.wait("54m")
    assert cloud.evicted == []
    cloud.wait("1m")
    assert cloud.evicted == ["train"]


def test_a_lease_lets_an_unresponsive_nodes_job_run_elsewhere():
    cloud = Cloud(replace(node("a"), pool="lab"))
    cloud.submit(pool("lab", "hosts", lease="1m"))
    cloud.run(job("train"))
    cloud.wait("1m")

    cloud.send(NodeSilent("a"), node("b"))
    cloud.wait("1m")
    assert cloud.state_of("train") == "lost"
    cloud.wait("15s")

    assert list(cloud.gpus("train")) == ["b"]


def test_work_moves_back_when_own_nodes_are_free_again_if_it_saves_its_progress():
    cloud, _ = renting(checkpoints="s3://runs")
    cloud.send(node("own"))
    cloud.wait("30m")
    assert cloud.evicted == []

    for _ in range(3):
        cloud.wait("6m")
        cloud.report("train", saved_ns=cloud.now)

    assert list(cloud.gpus("train")) == ["own"]
    assert [m.stage for m in cloud.machines()] == ["returning"]


def test_replicas_gather_on_few_hosts_and_the_reserve_stays_on():
    cloud = lab(4, reserve=1)
    cloud.run(*(service(f"s{n}", gpus=4, replicas=1) for n in range(8)))
    for name in {a.node: cloud.state.workloads[a.workload].name for a in all_of(cloud)}.values():
        cloud.cancel(name)

    cloud.wait("1h")
    cloud.take_back()
    cloud.wait("1h")

    assert len(cloud.running) == 4
    assert [m.stage for m in cloud.machines()] == ["joined"] * 3


def test_load_that_comes_back_within_the_idle_timeout_switches_nothing():
    cloud = lab(1)

    for n in range(6):
        cloud.run(job(f"j{n}"))
        cloud.finish(f"j{n}")
        cloud.wait("9m")

    assert [m.stage for m in cloud.machines()] == ["joined"]


def test_a_drained_host_is_not_powered_off():
    cloud = lab(2)

    cloud.send(Drain("h0"))
    cloud.wait("1h")

    assert [m.id for m in cloud.machines("returning")] == ["h1"]


def test_deleting_a_pool_gives_back_what_it_borrowed_and_says_what_that_ends():
    cloud, _ = renting()

    [[result]] = cloud.send(Undeclare("pool", "burst"))
    cloud.restart()

    assert result.ends == ["train"]
    assert cloud.view("burst").state == "deleting"
    assert [m.stage for m in cloud.machines()] == ["returning"]


def test_deleting_a_hosts_pool_leaves_its_hosts_at_work():
    cloud = lab(1)
    cloud.run(job("train"))

    cloud.send(Undeclare("pool", "lab"))
    cloud.wait("1h")

    assert cloud.running == {"train"}
    assert not cloud.machines()


def test_offline_work_rents_where_evicting_would_lose_more_than_the_wait():
    cloud = Cloud(node("own"))
    cloud.add(pool("burst", price=5, lead_time="5m"))
    cloud.run(job("long", gpus=8))
    cloud.wait("3h")

    cloud.submit(job("urgent", gpus=8, priority=9))
    cloud.boot()

    assert cloud.running == {"long", "urgent"}
    assert cloud.evicted == []


def all_of(cloud):
    return list(cloud.state.allocations.values())


def test_a_job_that_would_outlast_a_borrowed_node_holds_up_no_shorter_one():
    cloud = Cloud()
    cloud.add(pool("batch", "slurm", max_duration="1h"))
    cloud.submit(job("long", gpus=8, max_duration="4h"), job("short", gpus=8, max_duration="5m"))

    assert len(cloud.machines()) == 1
    cloud.boot(duration_ns=HOUR)

    assert (cloud.state_of("long"), cloud.state_of("short")) == ("pending", "running")
