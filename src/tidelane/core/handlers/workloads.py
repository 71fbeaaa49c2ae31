"""What owners and admins do to workloads."""

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.completion import end
from tidelane.core.lifecycle.transitions import record_event, transition
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason
from tidelane.model.errors import Refused
from tidelane.model.events import Cancel, SetAdmissionHolds, SetHeld, Warn
from tidelane.model.records import AdmissionHold
from tidelane.model.states import NOMINATED, Stage, WorkloadState


def on_cancel(event: Cancel, state: ClusterState) -> None:
    if workload := state.workloads.get(event.workload):
        end(state, workload, WorkloadState.CANCELLED, event.reason)


def on_set_held(event: SetHeld, state: ClusterState) -> None:
    workload = state.workloads.get(event.workload)
    if workload is None or workload.outcome:
        raise Refused("it has ended, so it cannot be paused or resumed.")
    if workload.is_service:
        raise Refused('only jobs can be paused. To rest a service, apply it with "replicas: 0".')
    state.put(replace(workload, held=event.held))
    for member in state.members(workload.id):
        if event.held and member.stage in NOMINATED and member.id in state.allocations:
            withdraw(state, member)
    source, target = (
        (Stage.RUNNING, Stage.USER_PAUSED) if event.held else (Stage.USER_PAUSED, Stage.RUNNING)
    )
    moved = [transition(state, m, target) for m in state.members(workload.id) if m.stage is source]
    if moved:
        happening = EventReason.PAUSED if event.held else EventReason.RESUMED
        record_event(state, moved[0], happening, "at its owner's request")


def on_warn(event: Warn, state: ClusterState) -> None:
    running = [
        m for m in state.members(event.workload) if m.stage in (Stage.RUNNING, Stage.USER_PAUSED)
    ]
    warned = [state.put(replace(member, cause=event.warning)) for member in running]
    if warned and event.warning:
        record_event(state, warned[0], EventReason.WARNED, event.warning)


def on_set_admission_holds(event: SetAdmissionHolds, state: ClusterState) -> None:
    for lifted in [e for e in state.table(AdmissionHold).values() if e not in event.holds]:
        state.drop(lifted)
    for hold in event.holds:
        state.put(hold)
