"""Nodes come, fall silent, drain and go. Silence is not death."""

from msgspec.structs import replace

from tidelane.core.admission.declarations import described, keeping_used_devices
from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.completion import released
from tidelane.core.lifecycle.transitions import evict, stop
from tidelane.core.provisioning.registration import CLOSED_BY_POOL, open_if_lent, pool_of_node
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import declared_pool, with_pool_facts
from tidelane.model.errors import NotFound, Refused, suggestion
from tidelane.model.events import Drain, NodeGone, NodeJoined, NodeSilent, Undrain
from tidelane.model.records import Node
from tidelane.model.states import LEAVING, NOMINATED, ClosedBy


def on_node_joined(event: NodeJoined, state: ClusterState) -> None:
    before = state.nodes.get(event.node)
    if before and before.contact.instance != event.contact.instance:
        if state.node_infos[event.node].allocations or not before.silent:
            raise Refused(
                f"another agent is known as {event.node}, and its work may still run. Give this "
                f'one another --name, or run "tidelane drain --force {event.node}" if that is gone.'
            )
        before = None
    pool = pool_of_node(state, event.node, event.pool)
    spec = declared_pool(state, pool)
    found = with_pool_facts(event.hardware, spec) if spec else event.hardware
    hardware = described(state, event.node, found)
    node = Node(
        event.node,
        found=found,
        hardware=keeping_used_devices(state, event.node, hardware),
        contact=event.contact,
        pool=pool,
        expires_ns=event.expires_ns,
    )
    if before:
        node = replace(
            node, closed=before.closed, closed_by=before.closed_by, draining=before.draining
        )
    state.put(node)
    if pool:
        open_if_lent(state, node)


def on_node_silent(event: NodeSilent, state: ClusterState) -> None:
    if (node := state.nodes.get(event.node)) and not node.silent:
        state.put(replace(node, silent_since_ns=state.now))
        state.device_loads.pop(node.id, None)
        _withdraw_promises(state, node)


def on_node_gone(event: NodeGone, state: ClusterState) -> None:
    remove_node(state, event.node, event.reason)


def on_drain(event: Drain, state: ClusterState) -> None:
    node = _node(state, event.node)
    if event.force and node.silent:
        remove_node(state, node.id, f"its node {node.id} was declared dead")
    else:
        drain_node(state, node, event.reason)


def on_undrain(event: Undrain, state: ClusterState) -> None:
    node = _node(state, event.node)
    if node.closed_by in CLOSED_BY_POOL:
        raise Refused(f"{node.id} is not drained but {node.closed}. It opens when work needs it.")
    open_if_lent(state, state.put(node.uncordoned()))


def drain_node(state: ClusterState, node: Node, reason: str) -> None:
    """Close a node and move its jobs off. Its replicas go once others have taken their place."""
    state.put(replace(node.cordoned(ClosedBy.DRAIN, reason), draining=True))
    _withdraw_promises(state, node)
    cause = f"its node {node.id} was {reason}"
    for allocation in list(state.node_infos[node.id].allocations.values()):
        workload = state.workloads[allocation.workload]
        if not workload.is_service:
            staying = sum(member.stage not in LEAVING for member in state.members(workload.id))
            shrinks = allocation.rank and staying > workload.job.nodes.min
            (stop if shrinks else evict)(state, allocation, cause)


def remove_node(state: ClusterState, name: str, cause: str) -> None:
    """Forget a node on which it is certain that nothing runs. Its work is queued again."""
    if node := state.nodes.get(name):
        _withdraw_promises(state, node)
        for allocation in list(state.node_infos[name].allocations.values()):
            released(state, state.allocations[allocation.id], None, cause)
        state.device_loads.pop(name, None)
        state.drop(node)


def _withdraw_promises(state: ClusterState, node: Node) -> None:
    for allocation in list(state.node_infos[node.id].allocations.values()):
        if allocation.stage in NOMINATED and allocation.id in state.allocations:
            withdraw(state, allocation)


def _node(state: ClusterState, name: str) -> Node:
    if name not in state.nodes:
        hint = suggestion(name, list(state.nodes)[:50])
        raise NotFound(f'there is no node "{name}". {hint}')
    return state.nodes[name]
