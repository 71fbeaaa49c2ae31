"""Why a workload is in its state, what would change that, and when it should start."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from tidelane.core.explain.pending_reasons import pending_reason
from tidelane.core.explain.pools import awaited_node
from tidelane.core.explain.status import status_of
from tidelane.core.scheduling.backfill import earliest_nodes, emptiest_first
from tidelane.core.scheduling.order import JobOrder
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Cause
from tidelane.model.records import Workload
from tidelane.model.states import WorkloadState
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
            elif alike.outcome.blocked is Cause.NO_ROOM:
                opening = earliest_nodes(state, workload, emptiest_first(state))
                start_ns = opening.start_ns if opening and opening.start_ns > state.now else NEVER
    elif missing and missing.outcome.blocked:
        words = pending_reason(state, workload, missing.outcome)
        reason, remedies = f"{reason}: {words.reason}", list(words.remedies)
    elif workload.held and not workload.outcome:
        remedies.append(f'Run "tidelane resume {workload.name}".')
    elif condition is WorkloadState.LOST:
        node = next(m.node for m in state.members(workload.id) if state.nodes[m.node].silent)
        remedies.append(f'If {node} is really gone, run "tidelane drain --force {node}".')
    start_at = None if start_ns == NEVER else start_ns / SECOND
    return Explanation(workload.name, condition, reason, remedies, start_at)


def explain_array(state: ClusterState, jobs: Sequence[Workload]) -> Explanation:
    """By its first job that waits, or else its first that has not ended, and a count of all."""
    by_progress: dict[str, list[Workload]] = {"waiting": [], "started": []}
    for job in sorted(jobs, key=lambda job: job.outcome is WorkloadState.SUCCEEDED):
        progress = job.outcome or ("started" if state.members(job.id) else "waiting")
        by_progress.setdefault(progress, []).append(job)
    groups = {progress: group for progress, group in by_progress.items() if group}
    first = explain(state, next(iter(groups.values()))[0])
    counts = ", ".join(f"{len(group)} {progress}" for progress, group in groups.items())
    return replace(first, reason="; ".join(filter(None, (first.reason, f"its array has {counts}"))))


def _jobs_ahead(state: ClusterState, job: Workload) -> int:
    """By the scheduler's order as it is now. Fair share may change that as jobs start."""
    classes = [c for c in state.pending.classes.values() if c.outcome.blocked not in _OUT_OF_LINE]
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
