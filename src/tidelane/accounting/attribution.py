"""Who pays for which part of a node just now."""

from collections import Counter, defaultdict
from itertools import starmap

from msgspec import Struct
from msgspec.structs import replace

from tidelane.accounting.timesheet import MAX_AMOUNT, Account
from tidelane.core.queries import ClusterState, declared_pool
from tidelane.model.fleet import Machine
from tidelane.model.hardware import Hardware
from tidelane.model.records import Allocation
from tidelane.model.shape import Shape, Sharing
from tidelane.model.specs.money import MICRO
from tidelane.model.states import STAGE_RESOURCES, ClosedBy, Stage
from tidelane.model.units import WHOLE_GPU

UNKNOWN_MODEL = "GPU"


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


def charges_of(state: ClusterState, name: str, quoted: int | None) -> NodeCharges:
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
    there = sorted(state.node_infos[name].allocations.items())
    paying = [a for _, a in there if STAGE_RESOURCES[a.stage].now.compute]
    if node.closed_by is ClosedBy.NOT_BORROWED and not (held or paying):
        return NodeCharges()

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

    def booked(id_: str, sign: int = 1) -> tuple[Holding, ...]:
        amounts = cpu_and_memory(state, name, state.allocations[id_].shape)
        return tuple(_holding(state, id_, account, sign * amount) for account, amount in amounts)

    models = Counter(device.model for device in devices)
    fleet = [(Account(node.pool, model, quoted), n * WHOLE_GPU) for model, n in models.items()]
    fleet += cpu_and_memory(state, name, node.hardware)
    return NodeCharges(
        (
            *starmap(Holding, fleet),
            *holdings(shares),
            *(holding for allocation in paying for holding in booked(allocation.id)),
        ),
        tuple(Refund(job, holdings(r) + booked(job, -1)) for job, r in sorted(refunds.items())),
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
