"""What follows when an allocation is gone: its workload goes on, runs again or ends."""

from msgspec.structs import replace

from tidelane.core.lifecycle.node_health import close_for_health_check, count_ending
from tidelane.core.lifecycle.recurrence import submit_next_run
from tidelane.core.lifecycle.transitions import record_event, stop
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import Allocation, Workload
from tidelane.model.reports import Status
from tidelane.model.specs.batch import REQUEUE_EXIT_CODE
from tidelane.model.states import LEAVING, ClosedBy, Stage, WorkloadState
from tidelane.model.units import MILLISECOND, MINUTE, SECOND

LAUNCH_ATTEMPTS = 5
MAX_NODE_FAULTS = 3
"""After so many, it may be the job that breaks its nodes, and its failures count again."""
DISK_FULL_ATTEMPTS = 15
"""About half an hour. It has an end because the job's own files may be what does not fit."""
DISK_PRESSURE_NS = 15 * SECOND
FIRST_BACKOFF_NS = 500 * MILLISECOND
MAX_BACKOFF_NS = 5 * MINUTE
BACKOFF_RESET_NS = 10 * MINUTE
"""How long a replica must have been ready for its service's crash loop to be over."""
MAX_QUICK_RESTARTS = 2
PREEMPTING_BACKOFF_FACTOR = 16
MAX_PREEMPTING_BACKOFF_NS = 30 * MINUTE


def end(state: ClusterState, workload: Workload, outcome: WorkloadState, note: str) -> None:
    """Stop a workload for good. It finishes when its allocations are gone."""
    if workload.outcome is None:
        workload = replace(workload, outcome=outcome, note=note, not_before_ns=0, waits_for=())
        if members := state.members(workload.id):
            state.put(workload)
            for member in members:
                stop(state, member, note)
        if not state.is_placed(workload.id):
            _finish(state, workload)


def released(
    state: ClusterState, allocation: Allocation, status: Status | None, cause: str = ""
) -> None:
    """An allocation was seen to exit or, without a status, went with its node."""
    state.drop(allocation)
    state.loads.pop(allocation.id, None)
    state.earlier_loads.pop(allocation.id, None)
    state.arrived.pop(allocation.id, None)
    state.idle_clocks.pop(allocation.id, None)
    if status and status.disk_full and not (node := state.nodes[allocation.node]).closed:
        state.put(node.cordoned(ClosedBy.DISK_PRESSURE, until_ns=state.now + DISK_PRESSURE_NS))
    if status and status.node_fault:
        close_for_health_check(state, state.nodes[allocation.node], status.node_fault)
    if cause:
        allocation = replace(allocation, cause=cause)
    # A job that was about to be evicted may still have finished by itself.
    if status and allocation.stage in LEAVING and (status.stopped or status.exit_code != 0):
        own_exit = None
    elif status and status.stopped and not status.fault:
        own_exit = None  # A lease ran out, or the machine shut down: no fault of the job's.
        allocation = replace(allocation, cause=f"its node {allocation.node} stopped it")
    else:
        own_exit = status
    workload = state.workloads[allocation.workload]
    if workload.is_service:
        _replica_gone(state, workload, allocation, own_exit)
    else:
        if status and workload.exit_code is None and workload.outcome:
            workload = state.put(replace(workload, exit_code=status.exit_code))
        if own_exit and workload.outcome is None:
            count_ending(state, workload, allocation, own_exit)
        _member_gone(state, workload, allocation, own_exit)


def fail_replica(
    state: ClusterState, service: Workload, note: str, replica: Allocation | None = None
) -> None:
    """Back off before the next start, and for longer if each start costs others their GPUs."""
    if replica and replica.version != service.version:
        return
    rollout = service.rollout and replace(service.rollout, failures=service.rollout.failures + 1)
    service = replace(service, note=note, rollout=rollout)
    if not service.not_before_ns:  # Replicas that fail together count once.
        earlier = service.failures if _is_in_crash_loop(state, service, replica) else 0
        backoff_ns = _backoff_ns(earlier)
        if service.preempted and earlier >= MAX_QUICK_RESTARTS:
            backoff_ns = min(backoff_ns * PREEMPTING_BACKOFF_FACTOR, MAX_PREEMPTING_BACKOFF_NS)
        service = replace(service, failures=earlier + 1, not_before_ns=state.now + backoff_ns)
    state.put(replace(service, recovered_ns=0, preempted=False))


def _is_in_crash_loop(state: ClusterState, service: Workload, failed: Allocation | None) -> bool:
    ready_since_ns = service.recovered_ns or state.now
    if failed:
        ready_by_ns = failed.started_ns + service.service.start_timeout
        running_ns = failed.since_ns if failed.stage is Stage.RUNNING else ready_by_ns
        ready_since_ns = min(ready_since_ns, ready_by_ns, running_ns)
    return state.now - ready_since_ns < BACKOFF_RESET_NS


def _replica_gone(
    state: ClusterState, service: Workload, gone: Allocation, exited: Status | None
) -> None:
    others = state.gang(gone)
    if exited and service.outcome is None and gone.stage not in LEAVING:
        note = f"replica {gone.rank} {_describe(exited)}"
        record_event(state, gone, EventReason.FAILED, note)
        fail_replica(state, service, note, gone)
        gone = replace(gone, cause=note)
    elif not others and gone.stage is not Stage.NOMINATED:
        record_event(state, gone, EventReason.FINISHED, gone.cause, state.now - gone.since_ns)
    for member in others:
        stop(state, member, gone.cause)
    if service.outcome and not state.members(service.id):
        _finish(state, service)


def _member_gone(
    state: ClusterState, job: Workload, gone: Allocation, exited: Status | None
) -> None:
    others = state.members(job.id)
    staying = [member for member in others if member.stage not in LEAVING]
    if job.outcome is None:
        if exited and (exited.exit_code != 0 or exited.fault):
            job = state.put(_after_failure(state, job, exited, gone.node))
            for member in staying:
                stop(state, member, job.note)
        elif exited:
            if not others:
                job = replace(job, outcome=WorkloadState.SUCCEEDED, exit_code=0, note="")
            elif job.id in state.elastic:
                job = state.put(replace(job, finishing=True))
        elif gone.rank and len(staying) >= job.job.nodes.min:
            if gone.stage is not Stage.NOMINATED:
                record_event(state, gone, EventReason.RESIZED, gone.cause)
        else:
            job = state.put(replace(job, note=gone.cause))
            for member in staying:
                stop(state, member, gone.cause)
    if state.members(job.id):
        return
    if job.outcome:
        _finish(state, replace(job, started_ns=gone.started_ns), gone)
    elif gone.stage is not Stage.NOMINATED:
        state.put(replace(job, attempt=job.attempt + 1, finishing=False))
        lost_ns = 0 if _saved_on_the_way_out(gone) else gone.unsaved_ns(state.now)
        gpus = gone.size * len(gone.devices) * (gone.shape.milli or 1000)
        event = EventReason.FAILED if job.not_before_ns else EventReason.EVICTED
        record_event(
            state, gone, event, job.note, state.now - gone.since_ns, lost_ns * gpus // 1000
        )


def _saved_on_the_way_out(allocation: Allocation) -> bool:
    """Whether it saved a checkpoint after it was told to stop."""
    return allocation.stage in LEAVING and allocation.saved_ns > allocation.since_ns


def _after_failure(state: ClusterState, job: Workload, status: Status, node: str) -> Workload:
    if status.node_fault and not (status.launched and job.node_faults >= MAX_NODE_FAULTS):
        note = f"its node {node} failed {status.node_fault}"
        return replace(job, note=note, node_faults=job.node_faults + status.launched)
    if job.job.slurm and status.exit_code == REQUEUE_EXIT_CODE:
        not_before_ns = state.now + _backoff_ns(min(job.attempt, 4))
        return replace(job, note="it asked to be requeued", not_before_ns=not_before_ns)
    if status.launched:
        job = replace(job, failures=job.failures + 1)
        tries, again = job.failures, job.failures <= job.job.retries
    else:
        job = replace(job, failed_launches=job.failed_launches + 1)
        attempts = DISK_FULL_ATTEMPTS if status.disk_full else LAUNCH_ATTEMPTS
        tries, again = job.failed_launches, job.failed_launches < attempts
    job = replace(job, note=_describe(status))
    if again:
        return replace(job, not_before_ns=state.now + _backoff_ns(tries - 1))
    return replace(job, outcome=WorkloadState.FAILED, exit_code=status.exit_code)


def _describe(status: Status) -> str:
    if not status.launched:
        return f"could not launch: {status.fault}"
    return status.fault or f"exited with code {status.exit_code}"


def _backoff_ns(earlier_failures: int) -> int:
    return min(FIRST_BACKOFF_NS << min(earlier_failures, 16), MAX_BACKOFF_NS)


def _finish(state: ClusterState, workload: Workload, last: Allocation | None = None) -> None:
    """The jobs that wait for it are settled from the backlog."""
    workload = state.put(replace(workload, finished_ns=state.now, not_before_ns=0, waits_for=()))
    if array := state.arrays.get(workload.array):
        array = state.put(array.counting(workload))
    failed = workload.outcome is WorkloadState.FAILED
    event = EventReason.FAILED if failed else EventReason.FINISHED
    gpus = {last.node: last.devices} if last else {}
    state.timeline.append(
        TimelineEvent(state.now, event, workload.id, workload.name, gpus, workload.note)
    )
    if (ended := array or workload).finished_ns is not None:
        submit_next_run(state, ended)
