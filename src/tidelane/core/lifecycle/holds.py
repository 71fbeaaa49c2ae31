"""Pausing a job, or keeping it from starting, at a user's request."""

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw_nominations
from tidelane.core.lifecycle.edits import has_started
from tidelane.core.lifecycle.transitions import record_event, transition
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason
from tidelane.model.records import Workload
from tidelane.model.states import Stage


def set_held(state: ClusterState, job: Workload, held: bool) -> None:
    state.put(replace(job, held=held))
    if held:
        withdraw_nominations(state, job)
    source, target = (
        (Stage.RUNNING, Stage.USER_PAUSED) if held else (Stage.USER_PAUSED, Stage.RUNNING)
    )
    moved = [transition(state, m, target) for m in state.members(job.id) if m.stage is source]
    if moved:
        reason = EventReason.PAUSED if held else EventReason.RESUMED
        record_event(state, moved[0], reason, "at its owner's request")


def put_hold(state: ClusterState, job: Workload) -> None:
    """Store a job whose holds have changed. One that has started goes on."""
    state.put(job)
    if (job.on_hold or job.admin_hold or job.refusal) and not has_started(state, job):
        withdraw_nominations(state, job)
