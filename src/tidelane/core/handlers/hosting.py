"""What a provider that runs the work itself does to nodes and allocations."""

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.transitions import evict
from tidelane.core.provisioning.registration import sync_cordon
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_specs import described, keeping_used_devices
from tidelane.model.hosting import (
    Disrupted,
    NodeDescribed,
    NodesExcluded,
    excluding,
    held_back,
    within,
)
from tidelane.model.specs.node_choice import NOT_IN
from tidelane.model.states import NOMINATED


def on_node_described(event: NodeDescribed, state: ClusterState) -> None:
    if node := state.nodes.get(event.node):
        found = within(node.found, event.left)
        hardware = keeping_used_devices(state, node.id, described(state, node.id, found))
        node = held_back(node, event.obstacle)
        node = state.put(replace(node, found=found, hardware=hardware))
        sync_cordon(state, node)


def on_nodes_excluded(event: NodesExcluded, state: ClusterState) -> None:
    """What has started there stays, as it does under Kubernetes."""
    for member in state.members(event.workload):
        if (
            member.stage in NOMINATED
            and member.node in event.nodes
            and member.id in state.allocations
        ):
            withdraw(state, member)
    if (workload := state.workloads.get(event.workload)) and not workload.outcome:
        terms = {key: value for key, value in workload.shape.selector if key != NOT_IN}
        selector = tuple(sorted((terms | excluding(event.nodes)).items()))
        state.put(replace(workload, shape=replace(workload.shape, selector=selector)))
        state.needs_scheduling = True


def on_disrupted(event: Disrupted, state: ClusterState) -> None:
    if allocation := state.allocations.get(event.allocation):
        evict(state, allocation, event.cause)
