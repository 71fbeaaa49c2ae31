"""What a provider that runs the work itself does to nodes and allocations."""

from msgspec.structs import replace

from tidelane.core.admission.declarations import described, keeping_used_devices
from tidelane.core.dispatch import handle
from tidelane.core.lifecycle.transitions import evict
from tidelane.core.provisioning.registration import open_if_lent
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.hosting import HELD_BACK, Disrupted, NodeDescribed, within


@handle.register
def _described(event: NodeDescribed, state: ClusterState) -> None:
    if node := state.nodes.get(event.node):
        found, closed = within(node.found, event.left), node.closed
        hardware = keeping_used_devices(state, node.id, described(state, node.id, found))
        if not closed or closed.startswith(HELD_BACK):
            closed = event.obstacle and HELD_BACK + event.obstacle
        node = state.put(replace(node, found=found, hardware=hardware, closed=closed))
        open_if_lent(state, node)


@handle.register
def _disrupted(event: Disrupted, state: ClusterState) -> None:
    if allocation := state.allocations.get(event.allocation):
        evict(state, allocation, event.cause)
