"""Who gives way on one node, and by which rung of the ladder."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec.structs import replace

from tidelane.core.lifecycle.transitions import (
    evict,
    gang_of,
    may_offload,
    offload_ns,
    stop,
    transition,
)
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Priority, priority_of
from tidelane.core.state.resources import Free, book
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, NOTHING, PARKED, RESIDENT, STAGE_RESOURCES, Held, Stage
from tidelane.model.units import MINUTE, SECOND, WHOLE_GPU

COLD_START_NS = MINUTE
NUISANCE_NS = 10 * SECOND
"""Added for each victim, so that of two equal costs the one with fewer victims wins."""


class Rung(IntEnum):
    PAUSE = 0
    OFFLOAD = 1
    SHRINK = 2
    EVICT = 3
    MOVE = 4
    """An eviction after which it has room elsewhere."""


_LEAVES: dict[Rung, Held] = {
    Rung.PAUSE: RESIDENT,
    Rung.OFFLOAD: PARKED,
    Rung.SHRINK: NOTHING,
    Rung.EVICT: NOTHING,
    Rung.MOVE: NOTHING,
}
_UNDER_WAY = {Stage.PAUSING: Rung.PAUSE, Stage.OFFLOADING: Rung.OFFLOAD}


class Victim(NamedTuple):
    allocation: Allocation
    rung: Rung
    rank: Priority
    cost_ns: int
    """GPU time that its whole gang loses."""
    milli: int
    """The GPUs that its queue gives up."""


Price = tuple[Priority, int]
FREE_OF_CHARGE: Price = ((False, -(2**62)), 0)


def price(victims: Sequence[Victim]) -> Price:
    """Lower ranks go first, whatever they lose; then the least work lost."""
    if not victims:
        return FREE_OF_CHARGE
    return max(victim.rank for victim in victims), sum(victim.cost_ns for victim in victims)


def ladder(
    state: ClusterState, allocation: Allocation, within_ns: int, may_pause: bool
) -> list[Victim]:
    """The ways in which an allocation can give way, cheapest first. The last frees everything."""
    workload = state.workloads[allocation.workload]
    unit = [member for member in gang_of(state, allocation) if member.stage not in LEAVING]
    rank = priority_of(workload)
    gpus_milli = len(unit) * max(len(allocation.devices) * (allocation.shape.milli or WHOLE_GPU), 1)

    def victim(rung: Rung, lost_ns: int) -> Victim:
        cost_ns = NUISANCE_NS + lost_ns * gpus_milli // WHOLE_GPU
        milli = gpus_milli // len(unit) if rung is Rung.SHRINK else gpus_milli
        return Victim(allocation, rung, rank, cost_ns, milli)

    rungs = []
    if workload.spec.preemption == "suspend":
        steps_aside = all(m.stage is Stage.RUNNING and m.can_offload for m in unit)
        if may_pause and steps_aside and len(unit) > 1:
            rungs.append(victim(Rung.PAUSE, 0))
        if may_offload(state, unit) and (takes_ns := offload_ns(state, allocation)) <= within_ns:
            rungs.append(victim(Rung.OFFLOAD, 2 * takes_ns))
    if not workload.is_service and allocation.rank and len(unit) > workload.job.nodes.min:
        return [victim(Rung.SHRINK, COLD_START_NS // len(unit))]
    if allocation.stage is Stage.NOMINATED:
        return [victim(Rung.EVICT, 0)]
    working = STAGE_RESOURCES[allocation.stage].now.compute
    unsaved_ns = (state.now if working else allocation.since_ns) - allocation.saved_ns
    lost_ns = COLD_START_NS + (0 if workload.is_service else max(unsaved_ns, 0))
    return [*rungs, victim(Rung.EVICT, lost_ns)]


def cheapest(
    info: NodeInfo,
    yielding: Sequence[Allocation],
    ladder_of: Callable[[Allocation], list[Victim]],
    enough: Callable[[Free], bool],
    overreaches: Callable[[Sequence[Victim]], bool],
) -> tuple[list[Victim], Free] | None:
    """The victims that make `enough` true of a node, and what is then free there.

    It takes everyone, then spares whom it can, dearest first. Dearest in all and dearest per GPU
    each miss cases that the other finds, so it tries both, and then smallest first if both take
    more from a queue than it has borrowed.
    """
    hardware, bare = info.node.hardware, info.planned
    for allocation in yielding:
        bare = book(bare, hardware, allocation, STAGE_RESOURCES[allocation.stage].planned, -1)
    if not yielding or not enough(bare):
        return None

    def sparing(order: list[list[Victim]]) -> tuple[list[Victim], Free]:
        free, taken = bare, []
        for rungs in order:
            allocation = rungs[0].allocation
            if enough(
                spared := book(
                    free, hardware, allocation, STAGE_RESOURCES[allocation.stage].planned
                )
            ):
                free = spared
                continue
            for victim in rungs:
                left = book(free, hardware, allocation, _LEAVES[victim.rung])
                if left is free or enough(left):
                    free = left
                    taken.append(victim)
                    break
        return taken, free

    ladders = map(ladder_of, yielding)
    in_all = sorted(ladders, key=lambda r: (r[0].rank, r[0].cost_ns), reverse=True)
    per_gpu = sorted(
        in_all,
        key=lambda r: (r[0].rank, r[0].cost_ns // max(len(r[0].allocation.devices), 1)),
        reverse=True,
    )
    plans = list(map(sparing, [in_all] if per_gpu == in_all else [in_all, per_gpu]))
    if all(overreaches(victims) for victims, _ in plans):
        plans = [sparing(sorted(in_all, key=lambda r: r[0].milli))]
    fair = [plan for plan in plans if not overreaches(plan[0])]
    return min(fair, key=lambda plan: price(plan[0]), default=None)


def displace(state: ClusterState, victim: Victim, claimant: Workload, by_ns: int) -> None:
    """Order a victim to give way. A rung that is not done by `by_ns` falls to eviction."""
    allocation = state.allocations.get(victim.allocation.id)
    if allocation is None or allocation.stage in LEAVING:
        return
    if _UNDER_WAY.get(allocation.stage, -1) >= victim.rung:
        return  # Its gang has been told already, for another of its nodes.
    unit = [member for member in gang_of(state, allocation) if member.stage not in LEAVING]
    if (
        victim.rung is Rung.SHRINK
        and len(unit) > state.workloads[allocation.workload].job.nodes.min
    ):
        stop(state, allocation, f"gave a node to {claimant.name}")
    elif victim.rung is Rung.PAUSE:
        for member in unit:
            transition(state, member, Stage.PAUSING, f"paused for {claimant.name}", by_ns)
    elif victim.rung is Rung.OFFLOAD and may_offload(state, unit):
        for member in unit:
            transition(state, member, Stage.OFFLOADING, f"offloaded for {claimant.name}", by_ns)
    elif victim.rung is Rung.MOVE:
        evict(state, allocation, f"moved to make room for {claimant.name}")
    else:
        evict(state, allocation, f"evicted for {claimant.name}")
    for member in unit:
        if (after := state.allocations.get(member.id)) and after.stage is not member.stage:
            state.put(replace(after, preempted_by=claimant.id))
