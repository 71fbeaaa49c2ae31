"""Warning the interactive jobs that idle, and then ending them.

Idleness is counted from one report of a job's load to the next, so time in which the server or the
node was away ends no job.
"""

from msgspec.structs import replace

from tidelane.core.lifecycle.completion import end
from tidelane.core.lifecycle.transitions import record_event
from tidelane.core.state.cluster_state import ClusterState, IdleClock
from tidelane.model.changes import EventReason
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import Stage, WorkloadState
from tidelane.model.units import MINUTE, SECOND, format_duration, roughly

MAX_REPORT_GAP_NS = 5 * SECOND
"""A longer gap between two reports is an absence, and does not count."""
MAX_NOTICE_NS = 5 * MINUTE
_HOLDING = frozenset({Stage.RUNNING, Stage.USER_PAUSED})


def count_idleness(state: ClusterState, job: Workload, timeout_ns: int) -> None:
    """Take in a new report on one of its members."""
    members = state.members(job.id)
    clock = state.idle_clocks.setdefault(members[0].id, IdleClock(state.now))
    gap_ns, clock.reported_ns = state.now - clock.reported_ns, state.now
    loads = [state.loads[member.id] for member in members if member.id in state.loads]
    if any(load.busy for load in loads):
        state.idle_clocks[members[0].id] = IdleClock(state.now)
        # A warning is journaled and a clock is not, so one may be left from before a restart.
        _set_warning(state, members, "")
        return
    could_compute = not any(load.paused for load in loads) and all(
        member.stage in _HOLDING and not state.nodes[member.node].silent for member in members
    )
    if not could_compute or gap_ns > MAX_REPORT_GAP_NS:
        return
    clock.idle_ns += gap_ns
    notice_ns = min(timeout_ns // 2, MAX_NOTICE_NS)
    if clock.delivered and clock.idle_ns >= timeout_ns:
        end(state, job, WorkloadState.CANCELLED, f"it was idle for {format_duration(timeout_ns)}")
    elif not clock.warned and clock.idle_ns >= timeout_ns - notice_ns:
        clock.warned, clock.idle_ns = True, timeout_ns - notice_ns
        warning = f"it is idle, and will be ended in {roughly(notice_ns)} unless it computes"
        _set_warning(state, members, warning)
        record_event(state, members[0], EventReason.WARNED, warning)


def _set_warning(state: ClusterState, members: list[Allocation], warning: str) -> None:
    """It is shown as the job's reason. In these stages a job has no other."""
    for member in members:
        if member.stage in _HOLDING:
            state.put(replace(member, cause=warning))
