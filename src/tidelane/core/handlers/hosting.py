"""What a provider that runs the work itself does to nodes and allocations."""

from msgspec.structs import replace

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.provisioning.registration import sync_cordon
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_specs import described, keeping_used_devices
from tidelane.model.hosting import Disrupted, NodeDescribed, held_back, within


def on_node_described(event: NodeDescribed, state: ClusterState) -> None:
    if node := state.nodes.get(event.node):
        found = within(node.found, event.left)
        hardware = keeping_used_devices(state, node.id, described(state, node.id, found))
        node = held_back(node, event.obstacle)
        node = state.put(replace(node, found=found, hardware=hardware))
        sync_cordon(state, node)


def on_disrupted(event: Disrupted, state: ClusterState) -> None:
    if allocation := state.allocations.get(event.allocation):
        evict(state, allocation, event.cause)
