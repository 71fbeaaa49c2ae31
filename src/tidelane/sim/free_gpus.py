"""Why the GPUs that nobody holds are free."""

from tidelane.accounting.loss import wanted_and_reserved
from tidelane.core.queries import ClusterState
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
        wanted, nodes = wanted_and_reserved(state)
        reserved_milli = sum(
            len(up[node].hardware.devices) * WHOLE_GPU - held_milli[node]
            for node in nodes
            if node in up
        )
        self.reserved.set(state.now, reserved_milli / WHOLE_GPU)
        self.unwanted.set(state.now, 0 if wanted else (free_milli - reserved_milli) / WHOLE_GPU)
