"""Random queue trees, GPU models, gangs and services, with the scheduler's promises checked.

No check reads a message. `python -m benchmarks.campaign scheduling` plays 10,000 seeds.
"""

from collections import Counter
from contextlib import suppress
from copy import copy
from random import Random

from harness import random_reservations
from harness.core import Cluster, job, node, queue, service
from tidelane.core import queries
from tidelane.core.engine import Engine
from tidelane.core.invariants import check_limits
from tidelane.core.state.pending import Cause
from tidelane.core.state.resources import accepts, all_free, book, fits, overdraws
from tidelane.model.errors import Refused
from tidelane.model.events import Apply, Drain, Observed, Undrain
from tidelane.model.records import Allocation, Node
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.states import IN_TRANSIT, ON_HOST, STAGE_RESOURCES, Stage
from tidelane.model.units import NEVER, SECOND

OPERATIONS = 18
LONG_RUN = 30
"""Operations in every fourth seed. The cost of a run grows with the square of its length."""
RESERVATIONS_FROM_SEED = 10_000
"""From here on, advance reservations and drains with a deadline are among the inputs."""
MAX_PREEMPTIONS_PER_INPUT = 4
"""Of one gang, between two things that happen from outside."""


class WatchedCluster(Cluster):
    """Beside it runs a twin that gets the same events and is never asked anything."""

    def __init__(self, *nodes, verbose=False):
        self.twin, self.verbose = Engine(), verbose
        self.preemptions = Counter()
        self.changes = 0
        super().__init__(*nodes)

    def step(self, *sent):
        holders = [alike for alike in self.state.pending.classes.values() if is_holding(alike)]
        held = [(alike, alike.head, copy(alike.reservation)) for alike in holders]
        decision = super().step(*sent)
        if self.verbose:
            tell(sent, decision)
        check_limits(self.state)
        random_reservations.check_nodes_are_vacated(self)
        assert decision.changes == self.twin.step(self.now, sent).changes, (
            "reads changed a decision"
        )
        self.changes += sum(isinstance(change.record, Allocation) for change in decision.changes)
        self.count_preemptions(decision)
        if len(held) == 1 and not any(isinstance(c.record, Node) for c in decision.changes):
            self.check_reservation(*held[0], decision)
        return decision

    def restart(self):
        self.twin = Engine(self.twin.state.records())
        super().restart()

    def ask_everything(self):
        for workload in self.state.workloads.values():
            queries.explain(self.state, workload)
            if workload.is_service:
                queries.scaling_of(self.engine, workload)
        queries.queue_views(self.state)
        queries.reservation_views(self.state)
        for name in self.state.nodes:
            queries.drain_plan(self.state, name, self.now, self.now)

    def count_preemptions(self, decision):
        if any(event.event in ("finished", "failed") for event in decision.timeline):
            self.preemptions.clear()  # An ending is an input too.
        victims = [c.after for c in decision.changes if getattr(c.after, "preempted_by", "")]
        self.preemptions.update({(each.workload, each.rank) for each in victims})
        worst = max(self.preemptions.values(), default=0)
        assert worst <= MAX_PREEMPTIONS_PER_INPUT, f"evictions are not bounded: {self.preemptions}"

    def check_reservation(self, alike, holder, kept, decision):
        """Unless it is outranked, only jobs that cannot delay the holder start on its nodes."""
        state, nodes = self.state, kept.nodes
        if not (alike.jobs and alike.head is holder and alike.outcome.blocked is Cause.NO_ROOM):
            return
        new = [
            c.after for c in decision.changes if isinstance(c.after, Allocation) and not c.before
        ]
        others = [state.workloads[each.workload] for each in new]
        rivals = others + [each.head for each in state.pending.classes.values()]
        if any(outranks(state, rival, holder) for rival in rivals if rival is not holder):
            return
        if alike.reservation and alike.reservation.wants_nodes:
            nodes = nodes & alike.reservation.nodes
        elif state.services:
            return  # Their replicas may have left too little for it.
        for allocation, other in zip(new, others, strict=True):
            gives_way = other.spec.priority < holder.spec.priority or other.spec.offload != "none"
            is_timed = state.time_limited > allocation.size or kept.start_ns != NEVER
            ends_in_time = other.job.max_duration and is_timed
            honoured = allocation.node not in nodes or gives_way or ends_in_time or other.attempt
            assert honoured, (
                f"a reservation is not honoured: {other.name} took {holder.name}'s node"
            )


def outranks(state, rival, holder):
    top = state.queues[rival.spec.queue].path[0]
    is_guaranteed = any(account.guarantee for account in top.accounts)
    wants_idle_gpus = rival.shape.gpus and not holder.shape.gpus
    is_higher = rival.is_service or rival.spec.priority > holder.spec.priority
    return is_higher or is_guaranteed or wants_idle_gpus


def tell(sent, decision):
    for event in sent:
        if isinstance(event, Apply):
            print(*(each.spec.written() for each in event.submissions))
        elif not isinstance(event, Observed):
            print(str(event)[:120])
    for event in decision.timeline:
        print(f"  {event.time_ns // SECOND} s:", event.name, event.event, event.gpus, event.reason)


def is_holding(alike):
    return alike.reservation is not None and alike.reservation.holding


def play(seed, verbose=False):
    """Raises `AssertionError` with the promise that was broken."""
    random = Random(seed)
    nodes = some_nodes(random)
    cluster = WatchedCluster(*nodes, verbose=verbose)
    # Among equals nothing is preempted, so reservations decide.
    equals = random.random() < 0.3
    queues = declare_queues(random, cluster, equals)
    services = []
    for number in range(OPERATIONS if seed % 4 else LONG_RUN):
        cluster.preemptions.clear()
        jobs = sorted(cluster.running - set(services))
        match random.choice(["job"] * 7 + ["end", "end", "wait", "wait", "tide", "rare"]):
            case "job":
                with suppress(Refused):
                    cluster.submit(some_job(random, f"j{number}", queues, equals))
            case "end" if jobs:
                cluster.finish(random.choice(jobs))
            case "wait":
                cluster.wait(random.choice(["10s", "3m", "12m"]))
            case "tide" if services and random.random() < 0.7:
                cluster.demand(random.choice(services), random.randint(0, 4))
            case "tide":
                with suppress(Refused):
                    cluster.submit(some_service(random, f"s{number}", queues))
                    services.append(f"s{number}")
            case "rare":
                disturb(random, cluster, nodes, jobs)
        if seed >= RESERVATIONS_FROM_SEED and random.random() < 0.25:
            random_reservations.disturb(random, cluster, nodes, queues)
        cluster.ask_everything()
        if not cluster.ignoring:
            check_nothing_idles(cluster)

    cluster.ignoring.clear()
    if cluster.state.advance_reservations.live:
        cluster.wait(random_reservations.ALL_ENDED_AFTER)
    cluster.send(*(Undrain(joined.node) for joined in nodes))
    check_it_comes_to_rest(cluster)
    check_nothing_idles(cluster)
    for name in services:
        cluster.cancel(name)
    while cluster.running:
        cluster.finish(min(cluster.running))
        check_nothing_idles(cluster)
    assert not cluster.state.allocations, "work is suspended for good on an idle cluster"
    return cluster


def disturb(random, cluster, nodes, jobs):
    match random.choice(["drain", "restart", "slow"]):
        case "drain":
            with suppress(Refused):
                cluster.send(random.choice([Drain, Undrain])(random.choice(nodes).node))
        case "restart":
            cluster.restart()
        case "slow":
            cluster.ignoring = set() if cluster.ignoring or not jobs else {random.choice(jobs)}
            cluster.send()


def check_it_comes_to_rest(cluster):
    """Time limits may still be running out, but then seven hours pass with no change."""
    for _ in range(LONG_RUN):
        changes = cluster.changes
        cluster.wait("7h")
        if cluster.changes == changes:
            assert cluster.engine.next_step_ns == NEVER, "the cluster does not settle: a timer runs"
            return
    raise AssertionError("the cluster does not settle")


def check_nothing_idles(cluster):
    """By a scan of the records. Only a reservation for a pending job excuses free resources."""
    state = cluster.state
    free = {name: all_free(each.hardware) for name, each in state.nodes.items() if not each.closed}
    for a in state.allocations.values():
        if a.node in free:
            free[a.node] = book(free[a.node], state.nodes[a.node].hardware, a, held_by(a))
    for alike in state.pending.classes.values():
        if could_start(state, alike.head, random_reservations.open_to(state, alike.head, free)):
            kept = alike.outcome.reservation
            waits = kept and kept.job.id in state.pending.class_of
            assert waits, f"GPUs idle while {alike.head.name} could use them: {alike.outcome}"
    for id_ in state.suspended.groups.keys() - state.services.keys():
        gang, owner = state.members(id_), state.workloads[id_]
        if all(m.stage is Stage.OFFLOADED and could_resume(state, m, free) for m in gang):
            models = [model_of(state, member.node) for member in gang]
            assert not is_within_limits(state, owner, models), f"GPUs idle under {owner.name}"


def held_by(allocation):
    return STAGE_RESOURCES[allocation.stage].now


def model_of(state, name):
    devices = state.nodes[name].hardware.devices
    return devices[0].model if devices else ""


def could_start(state, waiting, free):
    """On nodes of one model, which is enough for the check and needs no search."""
    groups = Counter()
    for name, room in free.items():
        hardware, within = state.nodes[name].hardware, waiting.spec.within
        domain = dict(hardware.labels).get(within) if within else ""
        groups[model_of(state, name), domain] += fits(room, hardware, waiting.shape)
    size = waiting.spec.nodes.min
    return any(
        count >= size and is_within_limits(state, waiting, [model] * size)
        for (model, _), count in groups.items()
    )


def could_resume(state, member, free):
    if member.node not in free:
        return False
    room, hardware = free[member.node], state.nodes[member.node].hardware
    return not overdraws(
        room, book(book(room, hardware, member, ON_HOST, -1), hardware, member, IN_TRANSIT)
    )


def is_within_limits(state, newcomer, models):
    specs = {spec.name: spec for spec in state.declared(QueueSpec)}
    running = [a for a in state.allocations.values() if held_by(a).compute]
    members = [(state.workloads[a.workload], model_of(state, a.node)) for a in running]
    used, asked = Counter(), set()
    for workload, model in members + [(newcomer, model) for model in models]:
        spec = specs.get(workload.spec.queue)
        while spec:
            for key in spec.limit:
                if amount := amount_of(workload.shape, model, key):
                    used[spec.name, key] += amount
                    asked |= {(spec.name, key)} if workload is newcomer else set()
            spec = specs.get(spec.parent)
    return all(used[name, key] <= specs[name].limit[key] for name, key in asked)


def amount_of(shape, model, key):
    of_host = {"cpu": shape.cpu_milli, "memory": shape.memory_mib * 1000}
    counts = key == "*" or accepts((key,), model)
    return of_host.get(key, shape.gpus * shape.milli * counts)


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


def some_quota(random, scale):
    keys = random.choice([["gpu"], ["gpu"], ["H100"], ["H100", "L4"], ["gpu", "cpu"], ["memory"]])
    amounts = {"cpu": 16 * scale, "memory": f"{64 * scale}GiB"}
    return {key: amounts.get(key, random.randint(1, 4) * scale) for key in keys}


def declare_queues(random, cluster, equals):
    names = ["default"]
    for number in range(random.randint(0, 5)):
        fields = {"weight": random.choice([1, 1, 3])}
        if number and random.random() < 0.6:
            fields["parent"] = random.choice(names[1:] or names)
        if random.random() < 0.6 and not equals:
            fields["guarantee"] = some_quota(random, 1)
        if random.random() < 0.4:
            fields["limit"] = some_quota(random, 2)
        with suppress(Refused):
            cluster.submit(queue(f"q{number}", **fields))
            names.append(f"q{number}")
    return names


def some_job(random, name, queues, equals):
    fields = {
        "gpus": random.choice([0, 0.5, 1, 1, 1, 2, 2, 4, "H100:2", "L4:1"]),
        "cpu": random.choice([0, 4, 16]),
        "memory": random.choice([None, "32GiB"]),
        "nodes": random.choice([1, 1, 1, 2, "1..3", "2..4"]),
        "queue": random.choice(queues),
        "priority": 0 if equals else random.choice([0, 0, 1, 2]),
        "offload": random.choice(["none", "none", "torch"]),
        "within": random.choice([None, None, None, "rack"]),
        "max_duration": random.choice([None] * (12 if equals else 3) + ["20m", "2h"]),
    }
    return job(name, **{key: value for key, value in fields.items() if value is not None})


def some_service(random, name, queues):
    fields = {
        "gpus": random.choice([1, 1, 2]),
        "nodes": random.choice([1, 1, 2]),
        "replicas": random.choice(["0..3", "1..4", 2]),
        "gpu_memory": random.choice([None, "20GiB"]),
        "queue": random.choice(queues),
        "priority": random.choice([0, 0, 1]),
        "offload": random.choice(["none", "torch"]),
    }
    given = {key: value for key, value in fields.items() if value is not None}
    return service(name, concurrency=1, **given)
