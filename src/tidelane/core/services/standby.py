"""Where sleepers are started, and which of them give up their room.

Room for sleepers is short: a card holds what three leave on it, and a job fits beside only two.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from math import ceil

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.placement.devices import best_group
from tidelane.core.placement.feasibility import suits
from tidelane.core.preemption.claim import Claim
from tidelane.core.preemption.cost import estimated_cost_ns, loses_work
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.replica_index import ReplicaIndex, computes
from tidelane.core.services.spread import Spread
from tidelane.core.services.targets import Target
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import priority_of
from tidelane.core.state.resources import Placement, accepts, book, booked_shape, residue_mib
from tidelane.model.hosting import is_adopted
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import EVERYTHING, ON_HOST, STAGE_RESOURCES, Stage
from tidelane.model.units import MINUTE, SECOND, WHOLE_GPU

NODES_COMPARED = 32
BESIDE_A_JOB = 2
"""How many sleepers and offloaded jobs a card can have, and still run a job."""
RETURNS_NS = 5 * MINUTE
"""Cards on which a job was offloaded more recently than this are likely to go back to it."""


def start_sleepers(
    scheduler: Scheduler, spread: Spread, service: Workload, index: ReplicaIndex, total: int
) -> None:
    """Start replicas that are to sleep, each on cards of its own, where no work is lost by it."""
    state = scheduler.state
    if index.size >= total or is_adopted(service.spec):
        return
    infos = list(state.node_infos.values())
    # For one sleeper, an even sample of a large fleet is enough.
    every = len(infos) // NODES_COMPARED if total - index.size == service.spec.nodes.min == 1 else 1
    for some in (infos[service.number % every :: every], infos) if every > 1 else (infos,):
        suited = (info for info in some if suits(state, info, service))
        if options := sorted(p for info in suited for p in _places_to_sleep(state, info, service)):
            break
    gangs = list(_in_gangs(state, service, [placement for *_, placement in options]))
    for gang in spread.evenly(service, index, gangs):
        if index.size >= total:
            return
        claim = Claim(state.workloads[service.id], len(gang), placements=gang, essential=False)
        scheduler.without_evicting(scheduler.try_schedule, claim)


def replace_blocked_sleepers(state: ClusterState, service: Workload, target: Target) -> bool:
    """Whether so many are kept from waking by other services that the rest could not meet a rise.

    If so, it stops as many of them as stand in the way of starting new ones.
    """
    sleepers = target.index.asleep.all()
    blocked = [sleeper for sleeper in sleepers if is_blocked(state, sleeper)]
    wanted = min(max(ceil(target.forecast.start.steepest), 1), len(sleepers))
    lacking = wanted - (len(sleepers) - len(blocked))
    if lacking <= 0 or is_adopted(service.spec) or not _has_places(state, service):
        return False
    for sleeper in blocked[: max(target.index.size + lacking - target.total, 0)]:
        evict(state, sleeper, "another service uses its GPU")
    return True


def thin_out_sleepers(state: ClusterState, targets: Mapping[str, Target], gpus: int) -> None:
    """Where only sleepers keep a job of so many GPUs off idle cards, the least useful stop."""
    worth = partial(_worth, targets)
    for node in {node: None for each in targets.values() for node in each.index.asleep.on}:
        info = state.node_infos[node]
        idle = [i for i, card in enumerate(info.planned.cards) if min(card[:2]) == WHOLE_GPU]
        for index in idle if len(idle) >= gpus and info.open else ():
            if _residues(info, index) > BESIDE_A_JOB:
                here = [each for each in info.allocations.values() if index in each.devices]
                asleep = [each for each in here if each.stage is Stage.OFFLOADED]
                jobs = [each for each in asleep if each.workload not in targets]
                sleepers = [each for each in asleep if _may_stop(state, each)]
                if sleepers and all(job.since_ns + RETURNS_NS <= state.now for job in jobs):
                    evict(state, min(sleepers, key=worth), "its leftover GPU memory blocked jobs")


def make_room_to_sleep(
    state: ClusterState, targets: Mapping[str, Target], gang: Sequence[Allocation]
) -> bool:
    """Stop sleepers that save less, for their host memory or their place on a card.

    Returns whether the gang will have room once what is stopping has gone.
    """
    mark, worth = state.mark(), partial(_worth, targets)
    for member in gang:
        info = state.node_infos[member.node]
        if not member.can_offload or info.node.silent:
            break
        has_room = partial(info.can_change, member, EVERYTHING, ON_HOST)
        if has_room(info.planned):
            continue
        asleep = (a for a in info.allocations.values() if a.stage is Stage.OFFLOADED)
        lesser = [a for a in asleep if _may_stop(state, a) and 2 * worth(a) < worth(member)]
        lesser.sort(key=lambda a: (set(a.devices).isdisjoint(member.devices), worth(a)))
        own, name = priority_of(state.workloads[member.workload]), member.workload
        for sleeper in lesser:
            if priority_of(state.workloads[sleeper.workload]) <= own and not has_room(info.planned):
                evict(state, sleeper, f"{state.workloads[name].name} has more use for its room")
        if not has_room(info.planned):
            break
    else:
        leaving = (a for m in gang for a in state.node_infos[m.node].allocations.values())
        return any(each.stage is Stage.STOPPING_OFFLOADED for each in leaving)
    state.roll_back(mark)
    return False


def _may_stop(state: ClusterState, sleeper: Allocation) -> bool:
    spec = state.workloads[sleeper.workload].spec
    return (
        sleeper.workload in state.services and spec.preemption != "never" and not is_adopted(spec)
    )


def _worth(targets: Mapping[str, Target], sleeper: Allocation) -> float:
    """The cold start that it saves, which matters the less the more replicas there are."""
    index = targets[sleeper.workload].index
    return max(index.start_ns, SECOND) / max(index.size, 1)


def _residues(info: NodeInfo, index: int) -> int:
    taken_mib = info.empty.cards[index].sleeper_mib - info.planned.cards[index].sleeper_mib
    return taken_mib and ceil(taken_mib / residue_mib(info.node.hardware.devices[index].memory_mib))


def is_blocked(state: ClusterState, sleeper: Allocation) -> bool:
    for member in state.gang(sleeper):
        info, devices = state.node_infos[member.node], set(member.devices)
        there = [a for a in info.allocations.values() if not devices.isdisjoint(a.devices)]
        if not any(computes(a) and a.workload in state.services for a in there):
            continue
        free = info.planned
        for job in (each for each in there if each.workload not in state.services):
            free = book(free, info.node.hardware, job, STAGE_RESOURCES[job.stage].planned, -1)
        if not info.can_resume(member, free):
            return True
    return False


def _has_places(state: ClusterState, service: Workload) -> bool:
    infos = (info for info in state.node_infos.values() if suits(state, info, service))
    roomy = (info for info in infos if any(_places_to_sleep(state, info, service)))
    return any(islice(roomy, service.spec.nodes.min - 1, None))


def _places_to_sleep(
    state: ClusterState, info: NodeInfo, service: Workload
) -> Iterator[tuple[bool, bool, bool, int, int, Placement]]:
    """Each after what speaks against it, gravest first."""
    shape, costs, taken, is_new = service.shape, Counter[int](), set[int](), True
    under_gangs = {i for each in info.allocations.values() if each.size > 1 for i in each.devices}
    for each in info.allocations.values():
        is_new &= each.workload != service.id
        if each.workload == service.id:
            taken.update(each.devices)
        elif computes(each):
            if loses_work(each) or each.workload in state.services:
                taken.update(() if _fits_beside(info, each, service) else each.devices)
            else:
                costs.update(dict.fromkeys(each.devices, estimated_cost_ns(state, each)))
    cards = [
        (_residues(info, index), costs[index], index)
        for index, device in enumerate(info.node.hardware.devices)
        if index not in taken and accepts(shape.models, device.model)
    ]
    cards.sort()
    while len(cards) >= shape.gpus > 0:
        devices = _best_linked(info, cards, shape.gpus)
        chosen = [card for card in cards if card[2] in devices]
        crowd, cost_ns = max(card[0] for card in chosen), max(card[1] for card in chosen)
        yield (
            crowd >= BESIDE_A_JOB,
            not under_gangs.isdisjoint(devices),
            is_new,
            cost_ns,
            crowd,
            Placement(info.node.id, devices),
        )
        cards = [card for card in cards if card[2] not in devices]


def _fits_beside(info: NodeInfo, other: Allocation, service: Workload) -> bool:
    if service.shape.gpus != 1 or len(other.devices) != 1 or loses_work(other):
        return False
    return info.fits_on(booked_shape(service), other.devices, info.planned)


def _best_linked(info: NodeInfo, cards: list[tuple[int, int, int]], count: int) -> tuple[int, ...]:
    """A replica keeps its devices for life, so their links count for more than today's jobs."""
    if count == 1 or not info.closeness:
        return tuple(sorted(index for *_, index in cards[:count]))
    return best_group(info.closeness, tuple(sorted(index for *_, index in cards)), count)


def _in_gangs(
    state: ClusterState, service: Workload, placements: list[Placement]
) -> Iterator[list[Placement]]:
    """Each placement joins the first gang of its domain that does not have its node yet."""
    size, within = service.spec.nodes.min, service.spec.within
    forming: dict[str | None, list[list[Placement]]] = {}
    for placement in placements:
        domain = state.node_infos[placement.node].labels.get(within) if within else ""
        gangs = forming.setdefault(domain, [])
        gang = next((g for g in gangs if all(each.node != placement.node for each in g)), None)
        if gang is None:
            gangs.append(gang := [])
        gang.append(placement)
        if len(gang) == size and domain is not None:
            gangs.remove(gang)
            yield gang
