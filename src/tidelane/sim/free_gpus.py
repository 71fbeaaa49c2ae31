"""Why the GPUs that nobody holds are free."""

from tidelane.core.queries import Cause, ClusterState
from tidelane.model.units import WHOLE_GPU
from tidelane.sim.agents import Agents
from tidelane.sim.machines import Machines
from tidelane.sim.tally import Tally


class FreeGpus:
    def __init__(self, machines: Machines, agents: Agents) -> None:
        self.reserved, self.unwanted = Tally(), Tally()
        self._machines, self._agents = machines, agents

    def count(self, state: ClusterState) -> None:
        up, held_milli = self._machines.up, self._agents.held_milli
        free_milli = self._machines.gpus.level * WHOLE_GPU - self._agents.allocated.level
        wanted, nodes = _wanted_and_reserved(state)
        reserved_milli = sum(
            len(up[node].hardware.devices) * WHOLE_GPU - held_milli[node]
            for node in nodes
            if node in up
        )
        self.reserved.set(state.now, reserved_milli / WHOLE_GPU)
        self.unwanted.set(state.now, 0 if wanted else (free_milli - reserved_milli) / WHOLE_GPU)


def _wanted_and_reserved(state: ClusterState) -> tuple[bool, set[str]]:
    """Whether any job waits for GPUs, and the nodes that are kept for somebody."""
    wanted = not state.suspended.groups.keys() <= state.services.keys()
    groups = state.nominated.groups.values()
    nodes = {state.allocations[id_].node for group in groups for id_ in group}
    for alike in state.pending.classes.values():
        if alike.outcome.blocked in (Cause.NO_ROOM, Cause.NODES_RESERVED):
            wanted |= alike.key.shape.gpus > 0
            if alike.outcome.reservation:
                nodes |= alike.outcome.reservation.nodes
    return wanted, nodes
