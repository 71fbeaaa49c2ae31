"""Seeded runs of everything at once, against the rules and against brute force."""

from contextlib import suppress
from itertools import combinations
from random import Random

import pytest

from harness.core import Cluster, job, node, queue, service
from tidelane.core.invariants import check_limits
from tidelane.core.placement.search import Placer
from tidelane.core.state.resources import all_free, book, fits
from tidelane.model.errors import Refused
from tidelane.model.events import Drain, Undrain
from tidelane.model.states import STAGE_RESOURCES


class CheckedCluster(Cluster):
    def step(self, *sent):
        decision = super().step(*sent)
        check_limits(self.state)
        return decision


def some_nodes(random):
    return [
        node(
            f"n{number}",
            gpus=random.choice([2, 4, 8]),
            model=random.choice(["H100", "H100", "L4"]),
            cpu=32,
            labels={"rack": f"r{number % 2}"},
        )
        for number in range(random.randint(2, 5))
    ]


def some_job(random, name):
    fields = {
        "gpus": random.choice([0, 0.25, 0.5, 1, 1, 2, 4, "H100:2"]),
        "cpu": random.choice([0, 4, 16]),
        "nodes": random.choice([1, 1, 1, 2, "1..3"]),
        "queue": random.choice(["default", "a", "b"]),
        "priority": random.randint(0, 2),
        "offload": random.choice(["none", "torch"]),
        "within": random.choice([None, None, "rack"]),
        "max_duration": random.choice([None, None, "20m", "2h"]),
    }
    return job(name, **{key: value for key, value in fields.items() if value is not None})


@pytest.mark.parametrize("seed", range(25))
def test_the_rules_hold_the_cluster_settles_and_everything_runs_in_the_end(seed):
    random = Random(seed)
    nodes = some_nodes(random)
    cluster = CheckedCluster(*nodes)
    cluster.submit(
        queue("lab", limit=8),
        queue("a", parent="lab", guarantee={"H100": 2}),
        queue("b", parent="lab", guarantee=3, limit={"H100": 4}),
        service("chat", replicas="0..3", gpu_memory="20GiB", concurrency=1),
    )
    names = []
    for number in range(50):
        match random.choice(["submit"] * 5 + ["end", "slow", "wait", "tide", "drain", "restart"]):
            case "submit":
                with suppress(Refused):
                    cluster.submit(some_job(random, f"j{number}"))
                    names.append(f"j{number}")
            case "end" if running := sorted(cluster.running - {"chat"}):
                cluster.finish(random.choice(running))
            case "slow" if names:
                cluster.ignoring ^= {random.choice(names)}
            case "wait":
                cluster.wait(random.choice(["10s", "3m", "20m"]))
            case "tide":
                cluster.demand("chat", random.randint(0, 3))
            case "drain":
                cluster.send(random.choice([Drain, Undrain])(random.choice(nodes).node))
            case "restart":
                cluster.restart()

    cluster.ignoring.clear()
    cluster.send(*(Undrain(joined.node) for joined in nodes))
    cluster.wait("1d")
    settled = len(cluster.timeline)
    cluster.wait("1d")
    assert all(notice.event in ("failed", "started") for notice in cluster.timeline[settled:])

    cluster.cancel("chat")
    while cluster.running:
        cluster.finish(min(cluster.running))
    fresh = CheckedCluster(*nodes)
    fresh.submit(*(d.spec.written() for d in cluster.state.declarations.values()))
    for left in [w for w in cluster.state.workloads.values() if w.finished_ns is None]:
        fresh.submit(left.spec.written())
        assert not fresh.running, f"{left.name} could run: {cluster.reason(left.name)}"


def free_without(state, name, leaving=()):
    hardware = state.nodes[name].hardware
    free = all_free(hardware)
    for allocation in state.allocations.values():
        if allocation.node == name and allocation not in leaving:
            free = book(free, hardware, allocation, STAGE_RESOURCES[allocation.stage].now)
    return free, hardware


@pytest.mark.parametrize("seed", range(15))
def test_the_index_finds_room_exactly_when_a_scan_does(seed):
    random = Random(seed)
    cluster = Cluster(*some_nodes(random))
    placer = Placer(cluster.state)
    for number in range(40):
        gpus, cpu = random.choice([0.25, 0.3, 0.5, 1, 2]), random.choice([1, 4, 12])
        cluster.submit(job(f"j{number}", gpus=gpus, cpu=cpu))
        if random.random() < 0.4:
            cluster.finish(random.choice(sorted(cluster.running)))

        state, last = cluster.state, cluster.workload(f"j{number}")
        scanned = {name for name in state.nodes if fits(*free_without(state, name), last.shape)}
        seats = placer.find(last, 1)
        assert bool(seats) == bool(scanned)
        assert {seat.node for seat in seats} <= scanned


@pytest.mark.parametrize("seed", range(40))
def test_preemption_loses_no_more_work_than_the_best_choice_of_victims(seed):
    random = Random(seed)
    cluster = Cluster(node("a"), node("b"), node("c"))
    for number in range(16):
        cluster.submit(job(f"j{number}", gpus=random.choice([1, 1, 2, 3, 4])))
        if f"j{number}" not in cluster.running:
            cluster.cancel(f"j{number}")
        cluster.wait(f"{random.randint(1, 90)}m")
    state, gpus = cluster.state, random.choice([2, 3, 4, 5, 6])
    running = list(state.allocations.values())

    def loss(victims):
        return sum(len(a.devices) * ((cluster.now - a.saved_ns) / 1e9 + 60) + 10 for a in victims)

    best = min(
        loss(victims)
        for name in state.nodes
        for here in [[a for a in running if a.node == name]]
        for count in range(len(here) + 1)
        for victims in combinations(here, count)
        if sum(len(a.devices) for a in here if a not in victims) + gpus <= 8
    )
    cluster.run(job("high", gpus=gpus, priority=1))

    assert loss([a for a in running if a.id not in state.allocations]) == pytest.approx(best)
