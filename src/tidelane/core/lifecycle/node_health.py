"""Closing a node that fails the site's health check, or on which job after job fails."""

from msgspec.structs import replace

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.job_failures import Failure
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.reports import Status
from tidelane.model.states import TRANSIENT_CLOSURES, ClosedBy, Stage
from tidelane.model.units import HOUR, MINUTE

FAILURES_IN_A_ROW = 5
USERS = 3
"""So many whose jobs fail there are evidence enough, without a comparison with other nodes."""
OUTLIVED_FACTOR = 10
CLOSED_FOR_NS = HOUR
MAX_CLOSED_SHARE = 0.1


def close_for_health_check(state: ClusterState, node: Node, failure: str) -> None:
    """A node that is closed for a lasting cause remembers the failure for when that ends."""
    if node.closed_by in TRANSIENT_CLOSURES:
        node = node.cordoned(ClosedBy.HEALTH_CHECK, failure)
    state.put(replace(node, failed_check=failure))


def count_ending(state: ClusterState, job: Workload, gone: Allocation, status: Status) -> None:
    """A job has ended by itself. A gang's failure says nothing of which node caused it."""
    failures = state.job_failures
    if status.exit_code == 0 and not status.fault:
        suspects = failures.succeeded(gone.node, job) if failures.streaks else []
    elif gone.size == 1 and not (status.node_fault or status.disk_full):
        failures.failed(gone.node, job, state.now, state.now - gone.started_ns)
        suspects = [gone.node]
    else:
        return
    for name in suspects:
        node = state.nodes.get(name)
        if node and not node.closed and (why := _evidence(state, name)) and _can_spare(state, node):
            state.put(node.cordoned(ClosedBy.JOB_FAILURES, why, state.now + CLOSED_FOR_NS))
            del failures.streaks[name]


def _evidence(state: ClusterState, node: str) -> str:
    """Jobs that are broken themselves fail on other nodes too, or work nowhere."""
    failures = state.job_failures.only_on(node, state.now)
    if len(failures) < FAILURES_IN_A_ROW:
        return ""
    if (users := len({failure.owner for failure in failures})) >= USERS:
        return f"{len(failures)} jobs of {users} users failed on it in a row"
    running_ns = {kind: _longest_run_ns(state, kind, node) for kind in {f.kind for f in failures}}
    proven = sum(_works_elsewhere(each, running_ns[each.kind]) for each in failures)
    if proven >= FAILURES_IN_A_ROW:
        return f"{proven} jobs failed on it in a row, and jobs like them work on other nodes"
    return ""


def _works_elsewhere(failure: Failure, running_ns: int) -> bool:
    return failure.worked_elsewhere or running_ns > max(OUTLIVED_FACTOR * failure.took_ns, MINUTE)


def _longest_run_ns(state: ClusterState, kind: object, node: str) -> int:
    """Of an array's jobs on other nodes. A bad node can use up a sweep before any of them ends."""
    jobs = state.placed_jobs(kind) if isinstance(kind, str) else ()
    members = (member for job in jobs for member in state.members(job.id) if member.node != node)
    running = (member for member in members if member.stage is Stage.RUNNING)
    return max((state.now - member.since_ns for member in running), default=0)


def _can_spare(state: ClusterState, node: Node) -> bool:
    """This is a guess, so it closes few nodes, and never the last of their kind."""
    closed = sum(each.closed_by is ClosedBy.JOB_FAILURES for each in state.nodes.values())
    model = state.node_infos[node.id].model
    alike = sum(info.open and info.model == model for info in state.node_infos.values())
    return alike > 1 and closed < max(int(MAX_CLOSED_SHARE * len(state.nodes)), 1)
