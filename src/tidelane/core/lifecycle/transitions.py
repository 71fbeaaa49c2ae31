"""Making allocations, and moving them from stage to stage, each with its time-out."""

from collections.abc import Sequence
from itertools import count

from msgspec.structs import replace

from tidelane.core.lifecycle.grace import kill_after_ns, time_to_stop_ns
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import Placement, booked_shape
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import (
    EVERYTHING,
    IN_TRANSIT,
    LEAVING,
    ON_HOST,
    RESIDENT,
    STAGE_RESOURCES,
    STUCK_WITH,
    Entitlement,
    Stage,
)
from tidelane.model.units import HOUR, MINUTE, NEVER, SECOND

STOP_MARGIN_NS = 30 * SECOND
"""How long past its grace an allocation may live before plans stop counting on its resources."""
STEP_BOUNDARY_NS = 30 * SECOND
_STOPPING = {ON_HOST: Stage.STOPPING_OFFLOADED, RESIDENT: Stage.STOPPING_PAUSED}
_COMPUTING = frozenset({Stage.STARTING, Stage.RUNNING})
_NOMINATED, _STARTING, _RUNNING = Stage.NOMINATED, Stage.STARTING, Stage.RUNNING


def allocate(
    state: ClusterState,
    workload: Workload,
    placements: Sequence[Placement],
    stage: Stage,
    entitlement: Entitlement = Entitlement.NONE,
) -> list[Allocation]:
    """Book a job, more members for it, or one more replica, as `STARTING` or `NOMINATED`."""
    existing, is_service, now_ns = state.members(workload.id), workload.is_service, state.now
    present = [] if is_service else existing
    taken = {allocation.rank for allocation in existing}
    ranks = (rank for rank in count() if rank not in taken)
    if present or is_service:
        # A rank can come again within one attempt, and an id must not.
        workload = state.put(replace(workload, serial=workload.serial + 1))
    replica = next(ranks) if is_service else None
    booked = []
    for place, placement in enumerate(placements):
        rank, member = (next(ranks), 0) if replica is None else (replica, place)
        id_ = f"{workload.id}-{workload.attempt}-{workload.serial}-{rank}"
        allocation = Allocation(
            id=f"{id_}-{member}" if member else id_,
            workload=workload.id,
            node=placement.node,
            rank=rank,
            devices=placement.devices,
            shape=booked_shape(workload),
            stage=stage,
            since_ns=now_ns,
            started_ns=now_ns,
            size=len(present) + len(placements),
            version=workload.version,
            deadline_ns=_deadline(state, workload, stage),
            ends_ns=present[0].ends_ns if present else _ends(state, workload, stage),
            saved_ns=now_ns,
            can_offload=workload.spec.offload != "none",
            entitlement=entitlement,
            member=member,
        )
        booked.append(state.put(allocation))
    if stage is _STARTING:
        record_event(state, booked[0], EventReason.RESIZED if present else EventReason.STARTED)
    return booked


def transition(
    state: ClusterState,
    allocation: Allocation,
    stage: Stage,
    cause: str = "",
    by_ns: int = NEVER,
    preempted_by: str = "",
) -> Allocation:
    workload, now_ns = state.workloads[allocation.workload], state.now
    if allocation.stage is _NOMINATED:
        ends_ns = _ends(state, workload, stage)
        allocation = replace(
            allocation, started_ns=now_ns, saved_ns=now_ns, ends_ns=ends_ns, was_nominated=True
        )
    elif STAGE_RESOURCES[allocation.stage].goal != STAGE_RESOURCES[stage].goal:
        allocation = replace(allocation, order=allocation.order + 1)
    if not STAGE_RESOURCES[allocation.stage].now.compute:
        waited_ns = now_ns - max(allocation.since_ns, allocation.saved_ns)
        allocation = replace(allocation, suspended_ns=allocation.suspended_ns + waited_ns)
    # The time limit counts only while the job may compute.
    if stage not in _COMPUTING:
        if allocation.ends_ns != NEVER:
            allocation = replace(allocation, ends_ns=NEVER, left_ns=allocation.ends_ns - now_ns)
    elif allocation.left_ns != NEVER:
        allocation = replace(allocation, ends_ns=now_ns + allocation.left_ns, left_ns=NEVER)
    return state.put(
        replace(
            allocation,
            stage=stage,
            since_ns=now_ns,
            deadline_ns=min(by_ns, _deadline(state, workload, stage, allocation)),
            cause=cause,
            preempted_by=preempted_by,
        )
    )


def stop(state: ClusterState, allocation: Allocation, cause: str, preempted_by: str = "") -> None:
    """Stop one member."""
    if allocation.stage is _NOMINATED:
        state.drop(allocation)
    elif allocation.stage not in LEAVING:
        stage = _STOPPING.get(STAGE_RESOURCES[allocation.stage].now, Stage.STOPPING)
        if (bound_ns := kill_after_ns(state, state.workloads[allocation.workload])) is not None:
            allocation = replace(allocation, kill_after_ns=bound_ns)
        transition(state, allocation, stage, cause, preempted_by=preempted_by)


def kill(state: ClusterState, allocation: Allocation) -> None:
    """End the grace of a member that has been told to stop."""
    if allocation.kill_after_ns != 0:
        deadline_ns = min(allocation.deadline_ns, state.now + STOP_MARGIN_NS)
        if allocation.stage not in STUCK_WITH.values():
            allocation = replace(allocation, deadline_ns=deadline_ns)
        state.put(replace(allocation, kill_after_ns=0, order=allocation.order + 1))


def evict(state: ClusterState, allocation: Allocation, cause: str, preempted_by: str = "") -> None:
    """Stop its whole gang."""
    for member in state.gang(allocation):
        stop(state, member, cause, preempted_by)


def staying(state: ClusterState, allocation: Allocation) -> list[Allocation]:
    """The members of its gang that have not been told to stop."""
    return [member for member in state.gang(allocation) if member.stage not in LEAVING]


def can_shrink(state: ClusterState, allocation: Allocation, gang_size: int) -> bool:
    """Whether its job could go on without it. Rank 0 hosts the rendezvous, so it has to stay."""
    extras = gang_size - state.workloads[allocation.workload].spec.nodes.min
    if extras > 0 and allocation.stage is not _NOMINATED:
        extras -= sum(member.stage is _NOMINATED for member in state.gang(allocation))
    return bool(allocation.rank) and extras > 0


def may_offload(state: ClusterState, gang: Sequence[Allocation]) -> bool:
    """Whether it is able to, and host memory and the cards' reserves have room for it."""
    for member in gang:
        if not (member.can_offload and member.devices and member.stage is _RUNNING):
            return False
        info = state.node_infos[member.node]
        for held, free in ((IN_TRANSIT, info.now), (ON_HOST, info.planned)):
            if info.node.silent or not info.can_change(member, EVERYTHING, held, free):
                return False
    return True


def record_event(
    state: ClusterState,
    allocation: Allocation,
    event: EventReason,
    reason: str = "",
    took_ns: int = 0,
    lost_gpu_ns: int = 0,
) -> None:
    """Add to the timeline of the allocation's job or replica."""
    workload = state.workloads[allocation.workload]
    name = f"{workload.name}/{allocation.rank}" if workload.is_service else workload.name
    gang = state.gang(allocation) or [allocation]
    gpus = {member.node: member.devices for member in gang if member.stage is not _NOMINATED}
    state.timeline.append(
        TimelineEvent(state.now, event, workload.id, name, gpus, reason, took_ns, lost_gpu_ns)
    )


def _ends(state: ClusterState, workload: Workload, stage: Stage) -> int:
    limit_ns = workload.time_limit_ns
    return NEVER if limit_ns is None or stage is _NOMINATED else state.now + limit_ns


def _deadline(
    state: ClusterState, workload: Workload, stage: Stage, allocation: Allocation | None = None
) -> int:
    if stage is _RUNNING:
        return NEVER
    service = workload.service if workload.is_service else None
    draining_ns = service.drain_timeout if service else 0
    match stage:
        case Stage.STARTING:
            return state.now + (service.start_timeout if service else HOUR)
        case Stage.NOMINATED | Stage.RESTORE_PENDING | Stage.UNPAUSE_PENDING:
            return state.now + HOUR
        case Stage.PAUSING:
            return state.now + STEP_BOUNDARY_NS
        case Stage.OFFLOADING if allocation:
            copy_ns = state.offload_times.offload_ns(allocation)
            return state.now + draining_ns + STEP_BOUNDARY_NS + 2 * copy_ns
        case Stage.RESTORING if allocation:
            return state.now + 2 * MINUTE + 2 * state.offload_times.offload_ns(allocation)
        case Stage.STOPPING | Stage.STOPPING_OFFLOADED | Stage.STOPPING_PAUSED:
            return state.now + time_to_stop_ns(state, workload) + STOP_MARGIN_NS
    return NEVER
