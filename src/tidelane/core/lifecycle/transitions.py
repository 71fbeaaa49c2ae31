"""Moving allocations from stage to stage, each with its time-out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import book, overdraws
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import (
    EVERYTHING,
    IN_TRANSIT,
    LEAVING,
    PARKED,
    RESIDENT,
    STAGE_RESOURCES,
    Stage,
)
from tidelane.model.units import HOUR, MINUTE, NEVER, SECOND

STOP_MARGIN_NS = 30 * SECOND
"""How long past its grace an allocation may live before plans stop counting on its room."""
STEP_BOUNDARY_NS = 30 * SECOND


class Placement(NamedTuple):
    node: str
    devices: tuple[int, ...]


def allocate(
    state: ClusterState,
    workload: Workload,
    ranks: Iterable[int],
    placements: Sequence[Placement],
    stage: Stage,
) -> list[Allocation]:
    """Book seats, either `STARTING` in free room or `RESERVED` in room that is being left."""
    present = [] if workload.is_service else state.members(workload.id)
    attempt = workload.attempt
    if present or workload.is_service:
        # A rank can come again within one attempt, and an id must not.
        workload = state.put(replace(workload, serial=workload.serial + 1))
    booked = [
        state.put(
            Allocation(
                id=f"{workload.id}-{attempt}-{workload.serial}-{rank}",
                workload=workload.id,
                node=placement.node,
                rank=rank,
                devices=placement.devices,
                shape=workload.shape,
                stage=stage,
                since_ns=state.now,
                started_ns=state.now,
                size=len(present) + len(placements),
                version=workload.version,
                deadline_ns=_deadline(state, workload, stage),
                ends_ns=present[0].ends_ns if present else _ends(state, workload, stage),
                saved_ns=state.now,
                can_offload=workload.spec.offload != "none",
            )
        )
        for rank, placement in zip(ranks, placements, strict=False)
    ]
    if stage is Stage.STARTING:
        record_event(state, booked[0], EventReason.RESIZED if present else EventReason.STARTED)
    return booked


def transition(
    state: ClusterState, allocation: Allocation, stage: Stage, cause: str = "", by_ns: int = NEVER
) -> Allocation:
    workload = state.workloads[allocation.workload]
    if allocation.stage is Stage.NOMINATED:
        ends_ns = _ends(state, workload, stage)
        allocation = replace(allocation, started_ns=state.now, saved_ns=state.now, ends_ns=ends_ns)
    elif STAGE_RESOURCES[allocation.stage].goal != STAGE_RESOURCES[stage].goal:
        allocation = replace(allocation, order=allocation.order + 1)
    # The time limit counts only while the job may compute.
    if stage not in (Stage.STARTING, Stage.RUNNING):
        if allocation.ends_ns != NEVER:
            allocation = replace(allocation, ends_ns=NEVER, left_ns=allocation.ends_ns - state.now)
    elif allocation.left_ns != NEVER:
        allocation = replace(allocation, ends_ns=state.now + allocation.left_ns, left_ns=NEVER)
    deadline_ns = min(by_ns, _deadline(state, workload, stage, allocation))
    return state.put(
        replace(
            allocation,
            stage=stage,
            since_ns=state.now,
            deadline_ns=deadline_ns,
            cause=cause,
            preempted_by="",
        )
    )


def stop(state: ClusterState, allocation: Allocation, cause: str) -> None:
    if allocation.stage is Stage.NOMINATED:
        state.drop(allocation)
    elif allocation.stage not in LEAVING:
        stages = {PARKED: Stage.STOPPING_OFFLOADED, RESIDENT: Stage.STOPPING_PAUSED}
        transition(
            state,
            allocation,
            stages.get(STAGE_RESOURCES[allocation.stage].now, Stage.STOPPING),
            cause,
        )


def gang_of(state: ClusterState, allocation: Allocation) -> list[Allocation]:
    """What starts and yields together with it: its gang, or the replica alone."""
    if state.workloads[allocation.workload].is_service:
        return [state.allocations[allocation.id]]
    return state.members(allocation.workload)


def evict(state: ClusterState, allocation: Allocation, cause: str) -> None:
    for member in gang_of(state, allocation):
        stop(state, member, cause)


def may_offload(state: ClusterState, unit: Sequence[Allocation]) -> bool:
    """Whether it is able to, and host memory and the cards' reserves have room for it."""
    for member in unit:
        if not (member.can_offload and member.devices and member.stage is Stage.RUNNING):
            return False
        info = state.node_infos[member.node]
        hardware = info.node.hardware
        for free, hold in ((info.now, IN_TRANSIT), (info.planned, PARKED)):
            parked = book(book(free, hardware, member, EVERYTHING, -1), hardware, member, hold)
            if info.node.silent or overdraws(free, parked):
                return False
    return True


def offload_ns(state: ClusterState, allocation: Allocation) -> int:
    """How long it should take from the order to its memory being free."""
    return state.offload_times.offload_ns(allocation)


def record_event(
    state: ClusterState,
    allocation: Allocation,
    event: EventReason,
    reason: str = "",
    took_ns: int = 0,
    lost_gpu_ns: int = 0,
) -> None:
    """Add to the timeline of the allocation's gang or replica."""
    workload = state.workloads[allocation.workload]
    if workload.is_service:
        name, unit = f"{workload.name}/{allocation.rank}", [allocation]
    else:
        name, unit = workload.name, state.members(workload.id) or [allocation]
    gpus = {a.node: a.devices for a in unit if a.stage is not Stage.NOMINATED}
    state.timeline.append(
        TimelineEvent(state.now, event, workload.id, name, gpus, reason, took_ns, lost_gpu_ns)
    )


def _ends(state: ClusterState, workload: Workload, stage: Stage) -> int:
    if workload.is_service or stage is Stage.NOMINATED or workload.job.max_duration is None:
        return NEVER
    return state.now + workload.job.max_duration


def _deadline(
    state: ClusterState, workload: Workload, stage: Stage, allocation: Allocation | None = None
) -> int:
    service = workload.service if workload.is_service else None
    draining_ns = service.drain_timeout if service else 0
    match stage:
        case Stage.STARTING if service:
            return state.now + service.start_timeout
        case Stage.STARTING | Stage.NOMINATED | Stage.RESTORE_PENDING | Stage.UNPAUSE_PENDING:
            return state.now + HOUR
        case Stage.PAUSING:
            return state.now + STEP_BOUNDARY_NS
        case Stage.OFFLOADING if allocation:
            return state.now + draining_ns + STEP_BOUNDARY_NS + 2 * offload_ns(state, allocation)
        case Stage.RESTORING if allocation:
            return state.now + 2 * MINUTE + 2 * offload_ns(state, allocation)
        case Stage.STOPPING | Stage.STOPPING_OFFLOADED | Stage.STOPPING_PAUSED:
            return state.now + draining_ns + workload.spec.grace + STOP_MARGIN_NS
    return NEVER
