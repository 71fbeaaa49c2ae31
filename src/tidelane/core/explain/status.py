"""A workload's state and the reason for it, in plain words."""

from tidelane.core.explain.activity import is_paused_by_requests
from tidelane.core.explain.pending_reasons import pending_reason
from tidelane.core.explain.pools import awaited_node
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Cause
from tidelane.model.records import Allocation, Workload, template_of
from tidelane.model.states import LEAVING, SUSPENDED, Stage, WorkloadState
from tidelane.model.units import SECOND, counted, roughly

_STATES = {
    Stage.NOMINATED: WorkloadState.PENDING,
    Stage.STARTING: WorkloadState.STARTING,
    Stage.RESTORING: WorkloadState.STARTING,
    Stage.RUNNING: WorkloadState.RUNNING,
    Stage.PAUSING: WorkloadState.RUNNING,
    Stage.OFFLOADING: WorkloadState.RUNNING,
    Stage.USER_PAUSED: WorkloadState.PAUSED,
    Stage.PAUSED: WorkloadState.PAUSED,
    Stage.UNPAUSE_PENDING: WorkloadState.PAUSED,
    Stage.OFFLOADED: WorkloadState.OFFLOADED,
    Stage.RESTORE_PENDING: WorkloadState.OFFLOADED,
}


def ready_replicas(state: ClusterState, service: str) -> list[Allocation]:
    """Each by its first member, which takes the requests."""
    replicas = state.members(service)
    running = (each for each in replicas if each.stage is Stage.RUNNING and not each.member)
    return [replica for replica in running if not state.nodes[replica.node].silent]


def state_of(state: ClusterState, workload: Workload) -> WorkloadState:
    """The same as `status_of` gives, without the cost of working out why a job waits."""
    array = state.arrays.get(workload.array)
    ending = workload.outcome or (array and array.template.outcome)
    if ending or workload.is_service or state.members(workload.id):
        return status_of(state, workload)[0]
    return WorkloadState.PENDING


def status_of(state: ClusterState, workload: Workload) -> tuple[WorkloadState, str]:
    if workload.outcome and workload.finished_ns is not None:
        return workload.outcome, workload.note
    members = state.members(workload.id)
    if workload.is_service and workload.outcome is None:
        return _service_status(state, workload, members)
    if lost := [m.node for m in members if state.nodes[m.node].silent]:
        reason = f"its node {lost[0]} is not responding, and it may still run there"
        ending = f"; it counts as {workload.outcome} once it has ended" if workload.outcome else ""
        return WorkloadState.LOST, reason + ending
    staying = [member for member in members if member.stage not in LEAVING]
    if members and not staying:
        return WorkloadState.STOPPING, members[0].cause
    if not members:
        if (array := state.arrays.get(workload.array)) and array.template.outcome:
            return WorkloadState.STOPPING, array.template.note
        return WorkloadState.PENDING, _why_pending(state, workload)
    first = staying[0]
    if first.stage is Stage.NOMINATED:
        return WorkloadState.PENDING, f"waiting for preempted jobs on {first.node} to exit"
    if first.stage is Stage.USER_PAUSED:
        return WorkloadState.PAUSED, "paused by its owner; it keeps its GPUs"
    if is_paused_by_requests(state, first):
        return WorkloadState.PAUSED, "a replica on its GPU is answering requests"
    return _STATES[first.stage], first.cause


def rollback_note(service: Workload) -> str:
    """Empty unless what was last applied is not what runs."""
    rejected = (r for r in service.revisions if r.version == service.rejected_version)
    return next(
        (f"revision {r.version + 1} was rolled back: {r.rolled_back}" for r in rejected), ""
    )


def _service_status(
    state: ClusterState, service: Workload, replicas: list[Allocation]
) -> tuple[WorkloadState, str]:
    trouble = service.note
    if service.not_before_ns > state.now:
        retry = f"retrying in {roughly(max(service.not_before_ns - state.now, SECOND))}"
        trouble = f"{trouble}; {retry}" if trouble else retry
    if not trouble and (missing := state.missing_replicas.get(service.id)):
        trouble = f"no room for {counted(missing.replicas, 'more replica')}"
        if missing.outcome.blocked is Cause.DATA:
            trouble = f"{counted(missing.replicas, 'more replica')} cannot start yet"
    sleepless = (f"replica {r.rank} cannot sleep: {r.obstacle}" for r in replicas if r.obstacle)
    trouble = trouble or next(sleepless, "")
    if ready_replicas(state, service.id):
        return WorkloadState.RUNNING, trouble or rollback_note(service)
    if any(_STATES.get(replica.stage) is WorkloadState.STARTING for replica in replicas):
        return WorkloadState.STARTING, trouble or rollback_note(service)
    if any(replica.stage is Stage.NOMINATED for replica in replicas):
        return WorkloadState.PENDING, "waiting for preempted jobs to exit"
    if trouble:
        return WorkloadState.PENDING, trouble
    verb = "wakes" if any(replica.stage in SUSPENDED for replica in replicas) else "starts"
    return WorkloadState.RUNNING, f"idle; the next request {verb} a replica"


def _why_pending(state: ClusterState, job: Workload) -> str:
    unswept = state.is_unswept(job)
    orders = state.arrays[job.array].template if unswept else job
    if orders.admin_hold or orders.on_hold:
        return f"put on hold by {'an admin' if orders.admin_hold else 'its owner'}"
    if orders.refusal:
        return orders.refusal
    if orders.held:
        return "paused by its owner"
    if orders.begin_ns and orders.begin_ns == orders.not_before_ns:
        reason = f"waits for its begin time, in {roughly(orders.begin_ns - state.now)}"
        return f"{job.note}; {reason}" if job.note else reason
    if job.waits_for and (awaited := state.submitted(job.waits_for[0].workload)):
        return f"waits for {template_of(awaited).name} to end"
    if job.throttled:
        return f"waits for its turn; its array runs {job.job.array_parallel} at a time"
    if unswept:
        return "the jobs of its array are still being queued"
    if job.not_before_ns:
        return f"{job.note}; trying again in {roughly(job.not_before_ns - state.now)}"
    outcome = state.pending.class_of[job.id].outcome
    reason = awaited_node(state, job) or pending_reason(state, job, outcome).reason
    return f"{job.note}; {reason}" if job.note else reason
