from dataclasses import astuple

import pytest
from msgspec.structs import replace

from harness.core import Cluster, job, node, service
from tidelane.model import events
from tidelane.model.overview import GpuUse
from tidelane.model.reports import DeviceLoad, Load
from tidelane.model.units import MILLISECOND, SECOND
from tidelane.server.monitoring.gpu_sampler import GpuSample, GpuSampler


class Watched(Cluster):
    def __init__(self, *nodes):
        super().__init__(*nodes)
        self.beats_ns, self.pauses = {}, []
        self.start_watching()

    def start_watching(self):
        self.surveyor = GpuSampler(self.beats_ns, lambda _: 0, lambda _, *n: self.pauses.append(n))
        self.look()

    def beat(self, devices=(), **counters):
        """A heartbeat of node a, one second after the last."""
        self.now += SECOND
        self.beats_ns["a"] = self.now
        loads = tuple(Load(self.allocations(name)[0].id, **c) for name, c in counters.items())
        self.send(events.Measured("a", loads, devices))

    def look(self):
        sample = GpuSample()
        list(self.surveyor.walk(self.state, sample))
        return sample


def use_of(sample):
    return pytest.approx(astuple(sample.use))


@pytest.fixture
def shared():
    cluster = Watched(node("a", gpus=2))
    cluster.run(job("big", gpu_memory="70GiB"), job("tune", gpu_memory="30GiB"))
    cluster.run(service("chat", gpu_memory="40GiB"))
    return cluster


def test_a_shared_card_is_split_by_the_time_that_each_side_had(shared):
    shared.beat(chat={"busy_ns": 300 * MILLISECOND}, tune={"paused_ns": 400 * MILLISECOND})

    sample = shared.look()

    assert use_of(sample) == astuple(GpuUse(serving=0.3, training=1.6, held=0.1))
    assert sorted(sample.map[0].gpus) == ["b", "t"]


def test_a_pass_between_two_heartbeats_keeps_the_last_rates(shared):
    shared.beat(chat={"busy_ns": SECOND // 2}, tune={"paused_ns": SECOND // 2})

    assert shared.look().use == shared.look().use == GpuUse(serving=0.5, training=1.5)


def test_each_pause_is_counted_once_although_the_agent_restarts(shared):
    for pauses in (4, 4, 6, 1, 2):
        shared.beat(tune={"pauses": pauses, "stopping_ns": pauses * MILLISECOND})
        shared.look()

    assert shared.pauses == [(4, 0.004), (2, 0.002), (1, 0.001)]


def test_a_restarted_server_does_not_count_earlier_pauses_again(shared):
    shared.beat(tune={"pauses": 500})
    shared.start_watching()

    shared.beat(tune={"pauses": 501})
    shared.look()

    assert shared.pauses == [(1, 0)]


def test_a_replica_without_requests_holds_its_card_and_a_fraction_leaves_the_rest_idle():
    cluster = Watched(node("a", gpus=3))
    cluster.run(service("chat"), job("small", gpus=0.25))

    assert use_of(cluster.look()) == astuple(GpuUse(training=0.25, held=1, idle=1.75))


def test_the_gpus_of_a_silent_node_are_down_whatever_ran_there(shared):
    shared.send(events.NodeSilent("a"))

    sample = shared.look()

    assert sample.use == GpuUse(down=2)
    assert sample.nodes == {("", "silent"): 1}


def test_busy_is_the_drivers_figure_where_there_is_one():
    cluster = Watched(node("a", gpus=1))
    cluster.run(job("starved"))

    cluster.beat(devices=(DeviceLoad(busy_milli=200),), starved={})

    [sums] = cluster.look().gpus.values()
    assert (sums.training, sums.busy) == (1, 0.2)


def test_a_replica_is_serving_for_each_heartbeat_in_which_it_had_a_request():
    cluster, letters = Watched(node("a", gpus=1)), ""
    cluster.run(service("chat"))

    for busy_ms in (0, 3, 3, 900):
        cluster.beat(chat={"busy_ns": busy_ms * MILLISECOND})
        letters += cluster.look().map[0].gpus

    assert letters == "hshs"


def test_a_job_that_requests_pause_on_one_gpu_only_holds_its_other():
    cluster = Watched(node("a", gpus=2))
    cluster.run(job("tune", gpus=2, gpu_memory="30GiB"), service("chat", gpu_memory="40GiB"))

    cluster.beat(tune={"paused": True})

    assert sorted(cluster.look().map[0].gpus) == ["b", "h"]


def test_a_gpu_that_is_given_to_someone_else_is_not_counted_as_idle():
    joined = node("a", gpus=2)
    free, taken = joined.hardware.devices
    devices = free, replace(taken, withheld="given to the pod web/a")

    sample = Watched(replace(joined, hardware=replace(joined.hardware, devices=devices))).look()

    assert (sample.use, sample.map[0].gpus) == (GpuUse(idle=1), "iw")


def peak_of(cluster):
    return sum(sums.replicas for sums in cluster.look().gpus.values())


def test_a_card_that_replicas_share_counts_once_towards_the_peak():
    cluster = Watched(node("a", gpus=1))
    cluster.run(*(service(name, gpu_memory="20GiB") for name in ("chat", "code")))

    assert cluster.gpus("chat") == cluster.gpus("code")
    assert peak_of(cluster) == 1


def test_the_spare_replica_of_a_rollout_is_no_peak():
    cluster = Watched(node("a", gpus=2))
    cluster.run(service("chat", replicas=1))
    cluster.ignoring.add("chat")

    cluster.submit(service("chat", replicas=1, env={"VERSION": "2"}))

    assert len(cluster.allocations("chat")) == 2
    assert peak_of(cluster) == 1
