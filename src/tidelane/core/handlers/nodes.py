"""Nodes join, stop responding, drain and leave. One that does not respond may still run work."""

from msgspec.structs import replace

from tidelane.core.lifecycle.node_health import close_for_health_check
from tidelane.core.lifecycle.nodes import begin_drain, mark_silent, remove_node
from tidelane.core.provisioning.offers import with_pool_defaults
from tidelane.core.provisioning.registration import (
    CLOSED_BY_POOL,
    pool_of_node,
    reopen,
    sync_cordon,
)
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_specs import described, keeping_used_devices
from tidelane.core.state.pools import declared_pool
from tidelane.model.errors import NotFound, Refused, suggestion
from tidelane.model.events import Drain, NodeChecked, NodeGone, NodeJoined, NodeSilent, Undrain
from tidelane.model.records import Node
from tidelane.model.states import ClosedBy
from tidelane.model.units import NEVER


def on_node_joined(event: NodeJoined, state: ClusterState) -> None:
    before = state.nodes.get(event.node)
    if before and before.contact.instance != event.contact.instance:
        if state.node_infos[event.node].allocations or not before.silent:
            raise Refused(
                f"another agent is known as {event.node}, and its work may still run. Give this "
                f'one another --name, or run "tidelane drain --force {event.node}" if that is gone.'
            )
        if before.drain_by_ns == NEVER:  # An admin's drain outlasts a reinstall.
            before = None
    pool = pool_of_node(state, event.node, event.pool)
    spec = declared_pool(state, pool)
    found = with_pool_defaults(event.hardware, spec) if spec else event.hardware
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
            node,
            closed=before.closed,
            closed_by=before.closed_by,
            draining=before.draining,
            reopens_ns=before.reopens_ns,
            drained_ns=before.drained_ns,
            drain_by_ns=before.drain_by_ns,
            failed_check=before.failed_check,
        )
    state.put(node)
    if pool:
        sync_cordon(state, node)


def on_node_silent(event: NodeSilent, state: ClusterState) -> None:
    if (node := state.nodes.get(event.node)) and not node.silent:
        mark_silent(state, node)


def on_node_gone(event: NodeGone, state: ClusterState) -> None:
    remove_node(state, event.node, event.reason)


def on_node_checked(event: NodeChecked, state: ClusterState) -> None:
    if (node := state.nodes.get(event.node)) and event.failure:
        close_for_health_check(state, node, event.failure)
    elif node:
        node = state.put(replace(node, failed_check=""))
        if node.closed_by is ClosedBy.HEALTH_CHECK:
            reopen(state, node)


def on_drain(event: Drain, state: ClusterState) -> None:
    node = _node(state, event.node)
    if event.force and node.silent:
        remove_node(state, node.id, f"its node {node.id} was declared dead")
    else:
        begin_drain(state, node, event.reason, event.within_ns)


def on_undrain(event: Undrain, state: ClusterState) -> None:
    node = _node(state, event.node)
    if node.closed_by in CLOSED_BY_POOL:
        raise Refused(f"{node.id} is not drained but {node.closed}. It opens when work needs it.")
    if node.closed_by is ClosedBy.HEALTH_CHECK:
        raise Refused(
            f"{node.id} is not drained, but fails {node.closed.rstrip('.')}. It opens by itself "
            "when that passes. Mend the node, or change the check."
        )
    if node.closed_by is ClosedBy.MAINTENANCE:
        raise Refused(
            f"{node.id} is not drained but closed for {node.closed}. To open it sooner, shorten "
            'that or run "tidelane delete reservation NAME".'
        )
    reopen(state, node)


def _node(state: ClusterState, name: str) -> Node:
    if name not in state.nodes:
        hint = suggestion(name, list(state.nodes)[:50])
        raise NotFound(f'there is no node "{name}". {hint}')
    return state.nodes[name]
