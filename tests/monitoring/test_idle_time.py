"""The causes of loss, as a server finds them from its records and its nodes' heartbeats."""

import msgspec
import pytest

from harness import sim
from harness.core import Cluster, job, node, queue, service
from tidelane.accounting.loss import loss_of
from tidelane.model import events
from tidelane.model.reports import Load
from tidelane.model.units import SECOND
from tidelane.server.monitoring.gpu_sampler import GpuSample, GpuSampler
from tidelane.server.monitoring.idle_time import IdleTime


class Watched(Cluster):
    def __init__(self, *nodes):
        super().__init__(*nodes)
        self._beats_ns = {}
        self._sampler = GpuSampler(self._beats_ns, lambda _: 0, lambda *_: None)
        self.causes()

    def beat(self, **counters):
        """A heartbeat of node a, one second after the last."""
        self.now += SECOND
        self._beats_ns["a"] = self.now
        loads = tuple(Load(self.allocations(name)[0].id, **c) for name, c in counters.items())
        self.send(events.Measured("a", loads))

    def causes(self):
        sample = GpuSample()
        self.idle_time = IdleTime(sample, self._sampler.working)
        list(self._sampler.walk(self.state, sample))
        list(self.idle_time.walk(self.state))
        time = self.idle_time.over(1)
        found = present(loss_of(time))
        assert (time.served + time.kept) / time.capacity + sum(found.values()) == pytest.approx(1)
        return found


def present(loss):
    return {cause: share for cause, share in msgspec.structs.asdict(loss).items() if share > 1e-6}


def simulated(folder, *scene):
    return present(sim.Run(folder, *scene, sim.settings(until="2h", warm_up="1h")).result.loss)


@pytest.mark.parametrize(
    ("loads", "fields"),
    [
        ({"chat": 1.25}, {"replicas": 3}),
        ({"chat": 0}, {"replicas": 2}),
        ({"chat": 5}, {"replicas": 2}),
        ({"chat": 0.5}, {"replicas": 2, "gpu": 2}),
        ({"chat": 0.5}, {"replicas": 2, "gpu": 0.5}),
        ({"chat": 0.25, "code": 0}, {"replicas": 1, "gpu_memory": "20GiB"}),
    ],
)
def test_services_lose_what_they_lose_in_the_simulator(tmp_path, loads, fields):
    cluster = Watched(node("a"))
    for name, load in loads.items():
        cluster.run(service(name, concurrency=1, **fields))
        cluster.demand(name, load)

    scene = (sim.service(tmp_path, name, [(0, load)], **fields) for name, load in loads.items())

    assert cluster.causes() == pytest.approx(simulated(tmp_path, sim.nodes(), *scene))


def test_a_job_between_requests_takes_away_the_rounding_as_in_the_simulator(tmp_path):
    sizes = {"replicas": 1, "gpu_memory": "40GiB"}
    cluster = Watched(node("a", gpus=1))
    cluster.run(service("chat", concurrency=1, **sizes), job("tune", gpu_memory="30GiB"))
    cluster.demand("chat", 0.25)
    cluster.beat(chat={"busy_ns": SECOND // 4}, tune={"paused_ns": SECOND // 4})

    chat = sim.service(tmp_path, "chat", [(0, 0.25)], **sizes)
    tune = sim.job("tune", "9d", gpu_memory="30GiB")

    assert cluster.causes() == simulated(tmp_path, sim.nodes(gpus=1), chat, tune) == {}
    [use] = cluster.idle_time.services.values()
    assert (use.ready, use.occupied) == (1, 0.25)


@pytest.mark.parametrize(("sizes", "cause"), [((6, 6), "fragments"), ((6, 8, 1), "reservations")])
def test_free_gpus_have_the_cause_that_they_have_in_the_simulator(tmp_path, sizes, cause):
    cluster = Watched(node("a"))
    for number, gpus in enumerate(sizes):
        cluster.submit(job(f"job-{number}", gpus=gpus))
        cluster.wait("20m")

    scene = (
        sim.job(f"job-{number}", "9d", gpus=gpus, simulate={"submit": f"{number * 20}m"})
        for number, gpus in enumerate(sizes)
    )

    assert cluster.causes() == simulated(tmp_path, sim.nodes(), *scene) == {cause: 2 / 8}


def test_the_free_gpus_of_a_queues_reservation_are_reserved_once_it_has_begun():
    cluster = Watched(node("a"), node("b"))
    booking = {"type": "reservation", "name": "launch", "queue": "lab", "gpu": 8, "from": "1h"}
    cluster.submit(queue("lab"), booking, admin=True)
    assert cluster.causes() == {"no_work": 1}

    cluster.wait("1h")

    assert cluster.causes() == {"reservations": 0.5, "no_work": 0.5}


def test_gpus_that_a_job_may_not_take_before_maintenance_are_reserved():
    cluster = Watched(node("a"))
    cluster.submit(
        {"type": "reservation", "name": "fans", "selector": {}, "from": "2m"}, admin=True
    )

    cluster.submit(job("train"))

    assert cluster.causes() == {"reservations": 1}


def test_a_start_an_offload_and_an_owners_pause_each_have_their_cause():
    cluster = Watched(node("a", gpus=4))
    cluster.run(job("low", gpus=2, offload="torch", priority=-1), job("held"))
    cluster.send(events.SetHeld(cluster.workload("held").id, True))
    cluster.ignoring |= {"low", "slow"}
    cluster.submit(job("slow", priority=9))
    cluster.submit(job("urgent", gpus=2, priority=9))

    assert cluster.causes() == {"cold_starts": 1 / 4, "copies": 2 / 4, "no_work": 1 / 4}


def test_a_job_whose_gpus_are_measured_idle_has_no_work():
    cluster = Watched(node("a", gpus=4))
    cluster.run(job("notebook", gpus=1), job("train", gpus=3))

    cluster.beat(notebook={"gpu_milli": 0}, train={"gpu_milli": 900})

    assert cluster.causes() == {"no_work": 1 / 4}


def test_a_service_with_a_route_of_its_own_is_judged_by_its_gpus():
    cluster = Watched(node("a", gpus=1))
    cluster.run(service("chat", replicas=1))

    cluster.beat(chat={"gpu_milli": 600})

    assert cluster.causes() == pytest.approx({"rounding": 0.4})


def test_gpus_that_are_down_are_left_out():
    cluster = Watched(node("a", gpus=2), node("b", gpus=2))
    cluster.run(job("train", gpus=2))
    [used] = cluster.gpus("train")

    cluster.send(events.Drain("b" if used == "a" else "a"))

    assert cluster.causes() == {}


def test_services_divide_a_card_that_they_share_and_one_that_never_starts_has_none():
    cluster = Watched(node("a", gpus=1))
    cluster.run(*(service(name, replicas=1, gpu_memory="20GiB") for name in ("chat", "code")))
    cluster.send(node("b", gpus=1))
    cluster.ignoring.add("broken")
    cluster.submit(service("broken", replicas=1))

    cluster.causes()

    assert cluster.allocations("broken")
    assert [use.ready for use in cluster.idle_time.services.values()] == [0.5, 0.5, 0]
