"""The ways in which work can give way, and the one price of disturbing it: GPU time lost."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tidelane.core.lifecycle.transitions import (
    can_shrink,
    evict,
    may_offload,
    staying,
    stop,
    transition,
)
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Priority, priority_of
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, NOTHING, ON_HOST, RESIDENT, Stage
from tidelane.model.units import MINUTE, SECOND, WHOLE_GPU

COLD_START_NS = MINUTE
TYPICAL_OFFLOAD_NS = 2 * SECOND
"""Out and back, for estimates."""
PER_VICTIM_NS = 10 * SECOND
"""So that of two equal costs the one with fewer victims wins."""
SLIGHTEST_NS = PER_VICTIM_NS + TYPICAL_OFFLOAD_NS
"""The estimate for offloading one GPU."""


class Rung(IntEnum):
    PAUSE = 0
    OFFLOAD = 1
    SHRINK = 2
    EVICT = 3
    MOVE = 4
    """An eviction after which it has room elsewhere."""


STILL_HELD = dict.fromkeys(Rung, NOTHING) | {Rung.PAUSE: RESIDENT, Rung.OFFLOAD: ON_HOST}
_SUSPENDING = {Rung.PAUSE: (Stage.PAUSING, "paused"), Rung.OFFLOAD: (Stage.OFFLOADING, "offloaded")}
_UNDER_WAY = {stage: rung for rung, (stage, _) in _SUSPENDING.items()}


class Victim(NamedTuple):
    allocation: Allocation
    rung: Rung
    priority: Priority
    cost_ns: int
    members: int
    """How many of its gang stop computing."""

    @property
    def gpus(self) -> int:
        return self.members * len(self.allocation.devices)


class Price(NamedTuple):
    """Lower priorities go first, whatever they lose; then the least work lost."""

    priority: Priority
    cost_ns: int


FREE = Price(Priority(False, -(2**62)), 0)


def price_of(victims: Sequence[Victim]) -> Price:
    if not victims:
        return FREE
    return Price(max(v.priority for v in victims), sum(v.cost_ns for v in victims))


def eviction_cost_ns(state: ClusterState, allocation: Allocation, members: int) -> int:
    """A cold start and, for a job, the work since its last checkpoint."""
    if allocation.stage is Stage.NOMINATED:
        return _cost_ns(allocation, members, 0)
    if allocation.workload in state.services:
        return _cost_ns(allocation, members, COLD_START_NS)
    return _cost_ns(allocation, members, COLD_START_NS + allocation.unsaved_ns(state.now))


def loses_work(allocation: Allocation) -> bool:
    return allocation.stage is not Stage.RUNNING or not allocation.can_offload


def estimated_cost_ns(state: ClusterState, allocation: Allocation) -> int:
    """Of its cheapest rung, without asking whether its nodes have room for an offload."""
    if loses_work(allocation):
        return eviction_cost_ns(state, allocation, allocation.size)
    return _cost_ns(allocation, allocation.size, TYPICAL_OFFLOAD_NS)


def ladder(
    state: ClusterState, allocation: Allocation, within_ns: int, may_pause: bool
) -> list[Victim]:
    """The ways in which an allocation can give way, cheapest first. The last frees everything."""
    workload, gang = state.workloads[allocation.workload], staying(state, allocation)
    priority, size, costs = priority_of(workload), len(gang), dict[Rung, int]()
    if can_shrink(state, allocation, size):
        cost_ns = _cost_ns(allocation, 1, COLD_START_NS)
        return [Victim(allocation, Rung.SHRINK, priority, cost_ns, 1)]
    if allocation.can_offload and workload.spec.preemption == "suspend":
        if may_pause and size > 1 and not (workload.is_service or any(map(loses_work, gang))):
            costs[Rung.PAUSE] = _cost_ns(allocation, size, 0)
        takes_ns = state.offload_times.offload_ns(allocation) if may_offload(state, gang) else None
        if takes_ns is not None and takes_ns <= within_ns:
            costs[Rung.OFFLOAD] = _cost_ns(allocation, size, 2 * takes_ns)
    costs[Rung.EVICT] = eviction_cost_ns(state, allocation, size)
    return [Victim(allocation, rung, priority, cost_ns, size) for rung, cost_ns in costs.items()]


def preempt(state: ClusterState, victim: Victim, preemptor: Workload, by_ns: int) -> None:
    """Order a victim to give way. A rung that is not done by `by_ns` falls to eviction."""
    allocation, rung = state.allocations.get(victim.allocation.id), victim.rung
    if allocation is None or allocation.stage in LEAVING:
        return
    if _UNDER_WAY.get(allocation.stage, -1) >= rung:
        return  # Its gang has been told already, for another of its nodes.
    gang = staying(state, allocation)
    if rung is Rung.SHRINK and can_shrink(state, allocation, len(gang)):
        stop(state, allocation, f"gave a node to {preemptor.name}", preemptor.id)
    elif rung is Rung.PAUSE or (rung is Rung.OFFLOAD and may_offload(state, gang)):
        stage, verb = _SUSPENDING[rung]
        for member in gang:
            transition(state, member, stage, f"{verb} for {preemptor.name}", by_ns, preemptor.id)
    else:
        verb = "moved to make room" if rung is Rung.MOVE else "evicted"
        evict(state, allocation, f"{verb} for {preemptor.name}", preemptor.id)


def _cost_ns(allocation: Allocation, members: int, lost_ns: int) -> int:
    gpu_milli = len(allocation.devices) * (allocation.shape.milli or WHOLE_GPU) or 1
    return PER_VICTIM_NS + lost_ns * members * gpu_milli // WHOLE_GPU
