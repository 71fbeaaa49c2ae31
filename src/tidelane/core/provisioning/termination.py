"""Removing a machine: it is cordoned, drained, terminated, and then confirmed gone."""

from msgspec.structs import replace

from tidelane.core.lifecycle.nodes import drain_node, remove_node
from tidelane.core.provisioning.registration import advance, sync_cordon
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.fleet import Machine, MachineStage
from tidelane.model.states import ClosedBy


def close(state: ClusterState, machine: Machine, note: str, evict: bool = True) -> None:
    """Without `evict` only its replicas move, and its jobs go on."""
    if machine.stage is MachineStage.RETURNING:
        return
    if machine.stage is MachineStage.REQUESTED:
        state.put(replace(machine, leave_by_ns=min(machine.leave_by_ns, state.now), note=note))
    elif machine.stage is not MachineStage.CLOSING:
        advance(state, machine, MachineStage.CLOSING, note)
    if node := state.nodes.get(machine.id):
        if evict and state.node_infos[node.id].allocations:
            drain_node(state, node, note)
        closed = node if node.closed else node.cordoned(ClosedBy.RETURNING)
        state.put(replace(closed, draining=True))


def above_limit(state: ClusterState, machines: list[Machine], max_nodes: int) -> list[Machine]:
    """Those that go when a pool's limit is lowered: the emptiest."""
    going = (MachineStage.CLOSING, MachineStage.RETURNING)
    staying = [machine for machine in machines if machine.stage not in going]
    staying.sort(
        key=lambda m: len(state.node_infos[m.id].allocations) if m.id in state.node_infos else -1
    )
    return staying[: max(len(staying) - max_nodes, 0)]


def forget(state: ClusterState, machine: Machine, note: str) -> None:
    """The provider says that the machine is gone."""
    info = state.node_infos.get(machine.id)
    if info and info.allocations and not info.node.silent:
        # Its agent still responds, so its jobs may still run. The next inventory retries.
        close(state, machine, note)
        return
    state.drop(machine)
    if info and machine.standing and not info.node.silent:
        sync_cordon(state, info.node)
    elif info:
        remove_node(state, machine.id, f"its node {machine.id} was {note}")
