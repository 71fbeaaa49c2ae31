"""Pausing and resuming a job at its owner's request."""

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.transitions import record_event, transition
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason
from tidelane.model.records import Workload
from tidelane.model.states import NOMINATED, Stage


def set_held(state: ClusterState, job: Workload, held: bool) -> None:
    state.put(replace(job, held=held))
    for member in state.members(job.id):
        if held and member.stage in NOMINATED and member.id in state.allocations:
            withdraw(state, member)
    source, target = (
        (Stage.RUNNING, Stage.USER_PAUSED) if held else (Stage.USER_PAUSED, Stage.RUNNING)
    )
    moved = [transition(state, m, target) for m in state.members(job.id) if m.stage is source]
    if moved:
        reason = EventReason.PAUSED if held else EventReason.RESUMED
        record_event(state, moved[0], reason, "at its owner's request")
