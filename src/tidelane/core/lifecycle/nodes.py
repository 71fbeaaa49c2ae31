"""What becomes of a node's work when the node is drained, stops responding or is gone."""

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.completion import released
from tidelane.core.lifecycle.transitions import can_shrink, evict, staying, stop
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Allocation, Node
from tidelane.model.states import NOMINATED, ClosedBy
from tidelane.model.units import NEVER


def drain_node(state: ClusterState, node: Node, reason: str) -> None:
    """Close a node and move its jobs off. Its replicas go once others have taken their place."""
    state.put(replace(node.cordoned(ClosedBy.DRAIN, reason), draining=True))
    for allocation in _without_nominations(state, node):
        if not state.workloads[allocation.workload].is_service:
            move_off(state, allocation, f"its node {node.id} was {reason}")


def move_off(state: ClusterState, member: Allocation, cause: str) -> None:
    """Its job goes on without it if it can, and is evicted otherwise."""
    shrinks = can_shrink(state, member, len(staying(state, member)))
    (stop if shrinks else evict)(state, member, cause)


def begin_drain(state: ClusterState, node: Node, reason: str, within_ns: int) -> None:
    """An admin's drain. The scheduler empties the node by the deadline that it records."""
    drained = node.cordoned(ClosedBy.DRAIN, f"drained: {reason}" if reason else "drained")
    by_ns = min(state.now + within_ns, NEVER - 1)
    state.put(replace(drained, draining=True, drained_ns=state.now, drain_by_ns=by_ns))
    _without_nominations(state, node)


def mark_silent(state: ClusterState, node: Node) -> None:
    """Its work may still run, so nothing is released. A replica that spans it cannot serve."""
    state.put(replace(node, silent_since_ns=state.now))
    state.device_loads.pop(node.id, None)
    for allocation in _without_nominations(state, node):
        if allocation.size > 1 and state.workloads[allocation.workload].is_service:
            evict(state, allocation, f"its node {node.id} is not responding")


def remove_node(state: ClusterState, name: str, cause: str) -> None:
    """Forget a node on which it is certain that nothing runs. Its work is queued again."""
    if node := state.nodes.get(name):
        for allocation in _without_nominations(state, node):
            released(state, state.allocations[allocation.id], None, cause)
        state.device_loads.pop(name, None)
        for copy in state.data.on_node(name):
            state.drop(copy)
        state.drop(node)


def _without_nominations(state: ClusterState, node: Node) -> list[Allocation]:
    """Withdraw those on the node, and return the allocations that are left."""
    allocations = state.node_infos[node.id].allocations
    for allocation in list(allocations.values()):
        if allocation.stage in NOMINATED and allocation.id in state.allocations:
            withdraw(state, allocation)
    return list(allocations.values())
