"""Why a workload is in its state, what would change that, and when it should start."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tidelane.core.explain.advance_reservations import notice_for
from tidelane.core.explain.pending_reasons import pending_reason
from tidelane.core.explain.pools import awaited_node, choice_of_pool
from tidelane.core.explain.status import status_of
from tidelane.core.scheduling.backfill import earliest_nodes, earliest_quota_ns, emptiest_first
from tidelane.core.scheduling.order import JobOrder
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Cause, Reservation, priority_of
from tidelane.model.records import JobArray, Submitted, Workload
from tidelane.model.states import STAGE_RESOURCES, WorkloadState
from tidelane.model.units import NEVER, SECOND, counted
from tidelane.model.views import Explanation

_OUT_OF_LINE = (Cause.UNSCHEDULABLE, Cause.ADMISSION_HOLD)
"""Jobs that wait for these reasons are ahead of nobody."""


def explain(state: ClusterState, workload: Workload) -> Explanation:
    condition, reason = status_of(state, workload)
    remedies, start_ns = list[str](), workload.not_before_ns or NEVER
    alike, missing = (
        state.pending.class_of.get(workload.id),
        state.missing_replicas.get(workload.id),
    )
    if alike and not awaited_node(state, workload):
        remedies += pending_reason(state, workload, alike.outcome).remedies
        if alike.outcome.blocked not in _OUT_OF_LINE:
            if ahead := _jobs_ahead(state, workload):
                reason += f"; {counted(ahead, 'job')} ahead of it"
            if (reservation := alike.reservation) and reservation.job.id == workload.id:
                start_ns = _start_ns(state, reservation)
    elif missing and missing.outcome.blocked:
        words = pending_reason(state, workload, missing.outcome)
        reason, remedies = f"{reason}: {words.reason}", list(words.remedies)
        if missing.outcome.blocked is Cause.NO_ROOM:
            reason += _shortage(state, workload)
    elif (workload.on_hold or workload.admin_hold) and not workload.outcome:
        who = "Ask an admin to run" if workload.admin_hold else "Run"
        remedies, start_ns = [f'{who} "tidelane release {workload.id}".'], NEVER
    elif workload.held and not workload.outcome:
        remedies.append(f'Run "tidelane resume {workload.name}".')
    elif condition is WorkloadState.LOST:
        node = next(m.node for m in state.members(workload.id) if state.nodes[m.node].silent)
        remedies.append(f'If {node} is really gone, run "tidelane drain --force {node}".')
    if alike or missing:
        reason += choice_of_pool(state, workload)
    reason = "; ".join(filter(None, (reason, notice_for(state, workload))))
    start_at = None if start_ns == NEVER else start_ns / SECOND
    return Explanation(workload.name, condition, reason, remedies, start_at)


def explain_array(state: ClusterState, array: JobArray) -> Explanation:
    """By its first job that waits, or else its first that has not ended, and a count of all."""
    placed = state.placed_jobs(array.id)
    waiting = array.size - sum(array.outcomes.values()) - len(placed)
    counts = Counter[str](waiting=0, started=0)
    counts[array.template.outcome or "waiting"] += waiting
    counts.update(job.outcome or array.template.outcome or "started" for job in placed)
    for outcome, count in array.outcomes.items():
        counts[outcome] += count
    listed = sorted((+counts).items(), key=lambda item: item[0] is WorkloadState.SUCCEEDED)
    summary = "its array has " + ", ".join(f"{count} {progress}" for progress, count in listed)
    unplaced = (job for job in unfinished_jobs(state, array) if not state.is_placed(job.id))
    first = explain(state, next(unplaced, None) or representative(state, array))
    return replace(first, reason="; ".join(filter(None, (first.reason, summary))))


def representative(state: ClusterState, submitted: Submitted) -> Workload:
    """The job that speaks for an array: one that has not ended, else one that did not succeed."""
    if isinstance(submitted, Workload):
        return submitted
    job = next(unfinished_jobs(state, submitted), submitted.result)
    assert job
    return job


def unfinished_jobs(state: ClusterState, array: JobArray) -> Iterator[Workload]:
    """Those that have yet to be made come last, as they will be."""
    yield from map(state.workloads.__getitem__, state.dependencies.unfinished[array.id])
    unmade = map(array.job_at, range(array.made, array.size))
    yield from (job for job in unmade if job.id not in state.workloads)


def _shortage(state: ClusterState, service: Workload) -> str:
    def awake(other: Workload) -> int:
        leaders = (replica for replica in state.members(other.id) if not replica.member)
        return sum(STAGE_RESOURCES[replica.stage].planned.compute for replica in leaders)

    others = (state.workloads[id_] for id_ in state.services if id_ != service.id)
    equals = [each for each in others if priority_of(each) == priority_of(service) and awake(each)]
    if not equals or awake(service) < service.service.replicas.min:
        return ""
    return (
        f"; it has {counted(awake(service), 'replica')}, and shares the GPUs with "
        f"{counted(len(equals), 'other service')} of its priority: each first gets its minimum, "
        "and then a fair share for the requests that it has"
    )


def _start_ns(state: ClusterState, reservation: Reservation) -> int:
    if not state.time_limited:
        return NEVER
    opening = earliest_nodes(state, reservation.job, emptiest_first(state), reservation.nodes)
    quota_ns = earliest_quota_ns(state, reservation.job, reservation.quota)
    start_ns = max(opening.start_ns, quota_ns) if opening and quota_ns is not None else NEVER
    return start_ns if start_ns > state.now else NEVER


def _jobs_ahead(state: ClusterState, job: Workload) -> int:
    """By the scheduler's order as it is now. Fair share may change that as jobs start."""
    above = {queue.name for queue in state.queues[job.spec.queue].path}
    classes = [
        alike
        for alike in state.pending.classes.values()
        if alike.outcome.blocked not in _OUT_OF_LINE
        if alike.outcome.account is None or alike.outcome.account.queue in above
    ]
    order = JobOrder(state, (alike.head for alike in classes))
    own, ahead = order.turn_of(job), 0
    for alike in classes:
        if alike.key.queue == job.spec.queue:
            ahead += bisect_left(alike.jobs, own[:-1], key=lambda other: order.turn_of(other)[:-1])
        else:
            ahead += bisect_left(
                alike.jobs,
                order.queue_turn_of(own),
                key=lambda other: order.queue_turn_of(order.turn_of(other)),
            )
    return ahead
