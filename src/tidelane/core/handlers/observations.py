"""What agents see of their allocations. Reports may come late, twice or out of order."""

from msgspec.structs import replace

from tidelane.core.lifecycle.completion import released
from tidelane.core.lifecycle.idle_timeout import count_idleness
from tidelane.core.lifecycle.transitions import evict, record_event, transition
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason
from tidelane.model.events import Measured, Observed, WarningDelivered
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.states import STAGE_RESOURCES, Goal, Phase, Stage
from tidelane.model.units import WHOLE_GPU

UNBOOKED_MILLI = 300
"""Use beyond what is booked that marks a device as busy with something else."""
_ARRIVALS = {
    (Stage.STARTING, Phase.RUNNING): Stage.RUNNING,
    (Stage.RESTORING, Phase.RUNNING): Stage.RUNNING,
    (Stage.PAUSING, Phase.PAUSED): Stage.PAUSED,
    (Stage.OFFLOADING, Phase.OFFLOADED): Stage.OFFLOADED,
}
_UNDER_WAY = frozenset({Stage.RESTORING, Stage.PAUSING, Stage.OFFLOADING})
_NEWS = {Stage.PAUSED: EventReason.PAUSED, Stage.OFFLOADED: EventReason.OFFLOADED}


def on_observed(event: Observed, state: ClusterState) -> None:
    for status in event.statuses:
        allocation = state.allocations.get(status.allocation)
        if allocation and allocation.node == event.node and allocation.stage is not Stage.NOMINATED:
            _take_in(state, allocation, status)


def on_measured(event: Measured, state: ClusterState) -> None:
    if info := state.node_infos.get(event.node):
        state.device_loads[event.node] = event.devices
        for load in event.loads:
            if allocation := info.allocations.get(load.allocation):
                state.earlier_loads[allocation.id] = state.loads.get(allocation.id, load)
                state.loads[allocation.id] = load
                workload = state.workloads[allocation.workload]
                if not workload.is_service and (timeout_ns := workload.job.idle_timeout):
                    count_idleness(state, workload, timeout_ns)
        hot = frozenset(
            index
            for index, (load, card) in enumerate(zip(event.devices, info.now.cards, strict=False))
            if load.busy_milli + min(card.job_milli, card.replica_milli)
            > WHOLE_GPU + UNBOOKED_MILLI
        )
        if hot != info.hot:
            info.hot = hot
            state.node_changed(info)


def on_warning_delivered(event: WarningDelivered, state: ClusterState) -> None:
    members = state.members(event.workload)
    if members and (clock := state.idle_clocks.get(members[0].id)):
        clock.delivered = clock.warned


def _take_in(state: ClusterState, allocation: Allocation, status: Status) -> None:
    if status.saved_ns > allocation.saved_ns:
        saved_ns = min(status.saved_ns, state.now)
        allocation = state.put(replace(allocation, saved_ns=saved_ns, suspended_ns=0))
    if status.phase is Phase.EXITED:
        released(state, allocation, status)
        return
    if status.order != allocation.order:
        return
    if status.obstacle != allocation.obstacle and allocation.workload in state.services:
        allocation = state.put(replace(allocation, obstacle=status.obstacle))
    booked = any(hold.offload_memory for hold in STAGE_RESOURCES[allocation.stage][:2])
    if status.phase is Phase.RUNNING and (not booked or allocation.stage is Stage.RESTORING):
        facts = {"can_offload": status.can_offload, "state_mib": status.state_mib}
        allocation = state.put(replace(allocation, **facts, pinned_mib=status.pinned_mib))
    state.offload_times.take_in(allocation, status)
    if status.fault and allocation.stage in _UNDER_WAY:
        evict(state, allocation, f"{allocation.stage} failed: {status.fault}")
    elif status.fault and STAGE_RESOURCES[allocation.stage].goal is Goal.OFFLOAD:
        evict(state, allocation, f"its offload was not enough: {status.fault}")
    elif stage := _ARRIVALS.get((allocation.stage, status.phase)):
        _arrive(state, allocation, stage)
    elif (
        allocation.stage is Stage.RUNNING and status.phase is Phase.STARTING and not status.obstacle
    ):
        transition(state, allocation, Stage.STARTING, "it fails its health check")


def _arrive(state: ClusterState, allocation: Allocation, stage: Stage) -> None:
    workload, arriving = state.workloads[allocation.workload], [allocation]
    if allocation.size > 1 and workload.is_service:
        # One process drives all of a replica, so no member is there until the last one is.
        state.arrived[allocation.id] = allocation.order
        arriving = [member for member in state.gang(allocation) if member.stage is not stage]
        if any(state.arrived.get(member.id) != member.order for member in arriving):
            return
        for member in arriving:
            del state.arrived[member.id]
    took_ns, cause = state.now - allocation.since_ns, allocation.cause
    if stage is not Stage.RUNNING:
        for member in arriving:
            transition(state, member, stage, cause)
        if all(member.stage is stage for member in state.gang(allocation)):
            record_event(state, allocation, _NEWS[stage], cause, took_ns)
        return
    for member in arriving:
        transition(state, member, Stage.USER_PAUSED if workload.held else stage)
    if workload.is_service:
        record_event(state, allocation, EventReason.READY, took_ns=took_ns)
        if allocation.version == workload.version:
            if workload.note:
                workload = state.put(replace(workload, note="", recovered_ns=state.now))
            if workload.ready_version != workload.version:
                state.put(replace(workload, ready_version=workload.version))
