"""A machine's way out: closed to new work, emptied, given back, and seen gone."""

from msgspec.structs import replace

from tidelane.core.fleet.lending import GOING_BACK, advance, open_if_lent
from tidelane.core.handlers.nodes import drain_node, remove_node
from tidelane.core.state.state import State
from tidelane.model.fleet import Machine, MachineStage


def close(state: State, machine: Machine, note: str, evict: bool = True) -> None:
    """Without `evict` only its replicas move, and its jobs go on."""
    if machine.stage is MachineStage.RETURNING:
        return
    if machine.stage is MachineStage.REQUESTED:
        state.put(replace(machine, leave_by_ns=min(machine.leave_by_ns, state.now), note=note))
    elif machine.stage is not MachineStage.CLOSING:
        advance(state, machine, MachineStage.CLOSING, note)
    if node := state.nodes.get(machine.id):
        if evict and state.rooms[node.id].allocations:
            drain_node(state, node, note)
        state.put(replace(node, closed=node.closed or GOING_BACK, draining=True))


def forget(state: State, machine: Machine, note: str) -> None:
    """The provider says that the machine is gone."""
    room = state.rooms.get(machine.id)
    if room and room.allocations and not room.node.silent:
        # Its agent still speaks, so its jobs may still run. The next survey comes back to it.
        close(state, machine, note)
        return
    state.drop(machine)
    if room and machine.standing and not room.node.silent:
        open_if_lent(state, room.node)
    elif room:
        remove_node(state, machine.id, f"its node {machine.id} was {note}")
