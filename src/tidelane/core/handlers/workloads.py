"""What owners and admins do to workloads."""

from msgspec.structs import replace

from tidelane.core.dispatch import handle
from tidelane.core.endings import end
from tidelane.core.orders import announce, move
from tidelane.core.planning.promises import withdraw
from tidelane.core.state.state import State
from tidelane.model.changes import Happening
from tidelane.model.errors import Refused
from tidelane.model.events import Cancel, SetEmbargoes, SetHeld, Warn
from tidelane.model.records import Embargo
from tidelane.model.states import AWAITING_ROOM, Stage, WorkloadState


@handle.register
def _cancel(event: Cancel, state: State) -> None:
    if workload := state.workloads.get(event.workload):
        end(state, workload, WorkloadState.CANCELLED, event.reason)


@handle.register
def _set_held(event: SetHeld, state: State) -> None:
    workload = state.workloads.get(event.workload)
    if workload is None or workload.outcome:
        raise Refused("it has ended, so it cannot be paused or resumed.")
    if workload.is_service:
        raise Refused('only jobs can be paused. To rest a service, apply it with "replicas: 0".')
    state.put(replace(workload, held=event.held))
    for member in state.members(workload.id):
        if event.held and member.stage in AWAITING_ROOM and member.id in state.allocations:
            withdraw(state, member)
    source, target = (Stage.RUNNING, Stage.HELD) if event.held else (Stage.HELD, Stage.RUNNING)
    moved = [move(state, m, target) for m in state.members(workload.id) if m.stage is source]
    if moved:
        happening = Happening.PAUSED if event.held else Happening.RESUMED
        announce(state, moved[0], happening, "at its owner's request")


@handle.register
def _warn(event: Warn, state: State) -> None:
    running = [m for m in state.members(event.workload) if m.stage in (Stage.RUNNING, Stage.HELD)]
    warned = [state.put(replace(member, cause=event.warning)) for member in running]
    if warned and event.warning:
        announce(state, warned[0], Happening.WARNED, event.warning)


@handle.register
def _set_embargoes(event: SetEmbargoes, state: State) -> None:
    for lifted in [e for e in state.table(Embargo).values() if e not in event.embargoes]:
        state.drop(lifted)
    for embargo in event.embargoes:
        state.put(embargo)
