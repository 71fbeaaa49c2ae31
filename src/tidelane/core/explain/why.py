"""Why a workload is in its state, what would change that, and when it should start."""

from collections.abc import Sequence
from dataclasses import replace

from tidelane.core.explain.pools import awaited_node
from tidelane.core.explain.status import status_of
from tidelane.core.quota.limits import admission_hold_on, is_short_of_quota
from tidelane.core.scheduling.backfill import reserve
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import priority_of
from tidelane.model.records import Workload
from tidelane.model.states import WorkloadState
from tidelane.model.units import NEVER, SECOND, counted
from tidelane.model.views import Explanation


def explain(state: ClusterState, workload: Workload) -> Explanation:
    condition, reason = status_of(state, workload)
    remedies, start_ns = list[str](), workload.not_before_ns or NEVER
    if workload.id in state.pending.key_by_id and not awaited_node(state, workload):
        remedies += state.pending_reasons.of(workload).remedies
        if state.feasibility.has_nodes_for(workload):
            if ahead := _ahead_of(state, workload):
                reason += f"; {counted(ahead, 'job')} ahead of it"
            else:
                start_ns = _opening_ns(state, workload)
    elif workload.id in state.obstacles:
        obstacle = state.pending_reasons.of(workload)
        reason, remedies = f"{reason}: {obstacle.reason}", list(obstacle.remedies)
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


def _ahead_of(state: ClusterState, job: Workload) -> int:
    """Jobs of a higher rank, and older ones of its own rank and queue, that could ever start."""
    rank, ahead = priority_of(job), 0
    for request, line in state.pending.lines.items():
        if request.rank < rank or not state.feasibility.has_nodes_for(state.workloads[line[0][1]]):
            continue
        if request.rank > rank:
            ahead += len(line)
        elif request.queue == job.spec.queue:
            ahead += sum(number < job.number for number, _ in line)
    return ahead


def _opening_ns(state: ClusterState, job: Workload) -> int:
    if admission_hold_on(state, job) or is_short_of_quota(state, job):
        return NEVER
    if state.earmarks.against(job):
        return NEVER
    reservation = reserve(state, job)
    return reservation.start_ns if reservation and reservation.start_ns > state.now else NEVER
