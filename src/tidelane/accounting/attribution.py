"""Who pays for which part of a node just now.

A node has one meter for what it has and for the work on its GPUs, whose shares depend on each
other. An allocation without GPUs has a meter of its own, since a node may run hundreds of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import starmap

from msgspec import Struct
from msgspec.structs import replace

from tidelane.accounting.timesheet import MAX_AMOUNT, Account
from tidelane.core.queries import ClusterState, declared_pool
from tidelane.model.changes import Decision
from tidelane.model.fleet import Machine
from tidelane.model.hardware import Hardware
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.shape import Shape, Sharing
from tidelane.model.specs.money import MICRO
from tidelane.model.states import STAGE_RESOURCES, ClosedBy, Stage
from tidelane.model.units import WHOLE_GPU

UNKNOWN_MODEL = "GPU"
_OWN_METER = "allocation "
"""Begins the name of an allocation's meter. That of a node is the node's."""


class Holding(Struct, frozen=True, omit_defaults=True):
    account: Account
    milli: int
    allocation: str = ""
    workload: str = ""


class Refund(Struct, frozen=True):
    """While the reflex keeps this job stopped, these are added to what is held."""

    job: str
    holdings: tuple[Holding, ...]


class NodeCharges(Struct, frozen=True, omit_defaults=True):
    holdings: tuple[Holding, ...] = ()
    refunds: tuple[Refund, ...] = ()


def quoted_price(state: ClusterState, machine: Machine) -> int | None:
    pool = declared_pool(state, machine.pool)
    return (
        None if pool and round(pool.price * MICRO) == machine.price_micro else machine.price_micro
    )


def meters_on(state: ClusterState, nodes: Iterable[str]) -> Iterator[str]:
    for node in nodes:
        yield node
        if info := state.node_infos.get(node):
            yield from map(_meter_of, info.allocations.values())


def meters_touched(state: ClusterState, decision: Decision) -> set[str]:
    names = set[str]()
    for change in decision.changes:
        match change.record:
            case Allocation() as allocation:
                names.add(_meter_of(allocation))
                node = state.nodes.get(allocation.node)
                if node and node.closed_by is ClosedBy.NOT_BORROWED:
                    names.add(node.id)  # It costs for as long as any work is left on it.
            case Node(id=name) | Machine(id=name):
                names.update(meters_on(state, [name]))
            case Workload(is_service=True, id=service):
                names.update(map(_meter_of, state.members(service)))
    return names


def charges_of(state: ClusterState, meter: str, quoted: int | None) -> NodeCharges:
    if not meter.startswith(_OWN_METER):
        return _charges_of_node(state, meter, quoted)
    allocation = state.allocations.get(meter.removeprefix(_OWN_METER))
    return NodeCharges(_booked(state, allocation) if allocation and _pays(allocation) else ())


def _meter_of(allocation: Allocation) -> str:
    return allocation.node if allocation.devices else _OWN_METER + allocation.id


def _pays(allocation: Allocation) -> bool:
    return STAGE_RESOURCES[allocation.stage].now.compute


def _charges_of_node(state: ClusterState, name: str, quoted: int | None) -> NodeCharges:
    node, machine = state.nodes.get(name), state.table(Machine).get(name)
    held = machine is not None and machine.held
    if node is None:
        if machine is None or not (held and machine.gpus):
            return NodeCharges()
        pool = declared_pool(state, machine.pool)
        model = pool.gpu.models[0] if pool and pool.gpu and pool.gpu.models else UNKNOWN_MODEL
        return NodeCharges(
            (Holding(Account(machine.pool, model, quoted), machine.gpus * WHOLE_GPU),)
        )
    there = state.node_infos[name].allocations.values()
    if node.closed_by is ClosedBy.NOT_BORROWED and not (held or any(map(_pays, there))):
        return NodeCharges()

    paying = sorted((a for a in there if a.devices and _pays(a)), key=lambda a: a.id)
    devices = node.hardware.devices
    on_card: dict[int, list[Allocation]] = defaultdict(list)
    for allocation in paying:
        for index in allocation.devices:
            on_card[index].append(allocation)
    shares: Counter[tuple[str, str]] = Counter()
    refunds: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for index, allocations in on_card.items():
        _split_card(allocations, devices[index].model, devices[index].memory_mib, shares, refunds)

    def holdings(amounts: Counter[tuple[str, str]]) -> tuple[Holding, ...]:
        return tuple(
            _holding(state, id_, Account(node.pool, model, quoted), milli)
            for (id_, model), milli in sorted(amounts.items())
            if milli
        )

    models = Counter(device.model for device in devices)
    fleet = [(Account(node.pool, model, quoted), n * WHOLE_GPU) for model, n in models.items()]
    fleet += cpu_and_memory(state, name, node.hardware)
    return NodeCharges(
        (
            *starmap(Holding, fleet),
            *holdings(shares),
            *(holding for allocation in paying for holding in _booked(state, allocation)),
        ),
        tuple(
            Refund(job, holdings(r) + _booked(state, state.allocations[job], -1))
            for job, r in sorted(refunds.items())
        ),
    )


def cpu_and_memory(
    state: ClusterState, node: str, amounts: Hardware | Shape
) -> list[tuple[Account, int]]:
    """What a node has of them, or what work books there."""
    machine, pool = state.table(Machine).get(node), state.nodes[node].pool
    rent = machine.price_micro if machine and machine.gpus and not machine.standing else 0
    both = (
        (Account(pool, "", rent or None, resource="cpu"), amounts.cpu_milli),
        (Account(pool, "", rent or None, resource="memory"), amounts.memory_mib),
    )
    return [(account, min(amount, MAX_AMOUNT)) for account, amount in both if amount]


def _booked(state: ClusterState, allocation: Allocation, sign: int = 1) -> tuple[Holding, ...]:
    amounts = cpu_and_memory(state, allocation.node, allocation.shape)
    return tuple(_holding(state, allocation.id, account, sign * n) for account, n in amounts)


def _split_card(
    allocations: list[Allocation],
    model: str,
    card_mib: int,
    shares: Counter[tuple[str, str]],
    refunds: dict[str, Counter[tuple[str, str]]],
) -> None:
    """Time that a replica lends is paid by the job that uses it, and by the replica otherwise."""
    milli = {a.id: a.shape.share_of(card_mib)[0] for a in allocations}
    if colocated := [a for a in allocations if a.shape.colocated]:
        # They split what other replicas leave of the card, by their memory.
        others = (a for a in allocations if a.shape.sharing is not Sharing.YIELDS)
        left = WHOLE_GPU - sum(milli[a.id] for a in others if not a.shape.colocated)
        left_mib = sum(a.shape.gpu_memory_mib for a in colocated)
        for each in colocated:
            milli[each.id] = left * each.shape.gpu_memory_mib // left_mib
            left, left_mib = left - milli[each.id], left_mib - each.shape.gpu_memory_mib
    unlent = {a.id: milli[a.id] for a in allocations if a.shape.sharing is Sharing.BURSTS}
    booked_twice = sum(milli.values()) - WHOLE_GPU
    for allocation in allocations:
        shares[allocation.id, model] += milli[allocation.id]
    for job in (a for a in allocations if a.shape.sharing is Sharing.YIELDS):
        # A job that its owner paused pays whatever the traffic does.
        refund = refunds[job.id] if job.stage is not Stage.USER_PAUSED else Counter()
        refund[job.id, model] -= milli[job.id]
        for replica in unlent:
            lent = max(min(booked_twice, unlent[replica], milli[job.id]), 0)
            booked_twice -= lent
            unlent[replica] -= lent
            milli[job.id] -= lent
            shares[replica, model] -= lent
            refund[replica, model] += lent


def _holding(state: ClusterState, allocation: str, held: Account, milli: int) -> Holding:
    workload = state.workloads[state.allocations[allocation].workload]
    spec, labels = workload.spec, tuple(sorted(workload.spec.labels.items()))
    account = replace(held, user=workload.owner, queue=spec.queue, tier=spec.tier, labels=labels)
    return Holding(account, milli, allocation, f"{workload.owner}/{spec.name}")
