"""Who pays for which part of a node just now."""

from collections import Counter, defaultdict

from msgspec import Struct
from msgspec.structs import replace

from tidelane.accounting.timesheet import Account
from tidelane.core.queries import ClusterState, declared_pool
from tidelane.model.fleet import Machine
from tidelane.model.records import Allocation
from tidelane.model.shape import Sharing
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
    paying = [
        a
        for a in state.node_infos[name].allocations.values()
        if STAGE_RESOURCES[a.stage].now.compute
    ]
    if node.closed_by is ClosedBy.NOT_BORROWED and not (held or paying):
        return NodeCharges()

    devices = node.hardware.devices
    on_card: dict[int, list[Allocation]] = defaultdict(list)
    for allocation in sorted(paying, key=lambda allocation: allocation.id):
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
    fleet = (Holding(Account(node.pool, m, quoted), n * WHOLE_GPU) for m, n in models.items())
    return NodeCharges(
        (*fleet, *holdings(shares)),
        tuple(Refund(job, holdings(r)) for job, r in sorted(refunds.items())),
    )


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


def _holding(state: ClusterState, allocation: str, gpus: Account, milli: int) -> Holding:
    workload = state.workloads[state.allocations[allocation].workload]
    spec, labels = workload.spec, tuple(sorted(workload.spec.labels.items()))
    account = replace(gpus, user=workload.owner, queue=spec.queue, tier=spec.tier, labels=labels)
    return Holding(account, milli, allocation, f"{workload.owner}/{spec.name}")
