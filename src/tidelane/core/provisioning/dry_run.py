"""Placing work on nodes that are not there yet, with the real scheduler, and then undoing it.

So quota, selectors and topology decide what is rented exactly as they decide what runs.
"""

from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from tidelane.core.scheduling.attempt import start
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pools import Pool, Pools, expected
from tidelane.model.fleet import Machine, MachineStage, Offer
from tidelane.model.records import Node, Workload
from tidelane.model.reports import Contact
from tidelane.model.states import Stage
from tidelane.model.units import NEVER

COMING = (MachineStage.REQUESTED, MachineStage.STARTING)


@dataclass
class DryRun:
    state: ClusterState
    fleet: Pools
    tries: int = 0

    def pretend(self, pool: Pool, offer: Offer, machine: Machine) -> None:
        """As if the machine had joined."""
        state, loan_ns = self.state, pool.spec.max_duration
        hardware = expected(state, pool, offer, machine.id)
        labels = dict.fromkeys(offer.alike, machine.request) | dict(hardware.labels)
        hardware = replace(hardware, labels=tuple(sorted(labels.items())))
        expires_ns = NEVER if loan_ns is None else state.now + loan_ns
        node = state.nodes.get(machine.id)
        if node and not node.silent:
            state.put(node.uncordoned())
        elif not (node and state.node_infos[node.id].allocations):
            state.put(Node(machine.id, hardware, hardware, Contact(), machine.pool, expires_ns))

    def pretend_the_coming(self) -> None:
        for pool in self.fleet.pools.values():
            offers = {offer.name: offer for offer in pool.offers or ()}
            for machine in self.fleet.machines_of(pool.spec.name):
                if machine.stage in COMING and machine.leave_by_ns == NEVER:
                    self.pretend(pool, offers.get(machine.offer, Offer("")), machine)

    def placement(self, workload: Workload, preempting: bool = True) -> list[str]:
        """Start the job, or one more replica. Returns its nodes, or none if it found no room."""
        state, mark = self.state, self.state.mark()
        self.tries += 1
        before = {member.id: member.rank for member in state.members(workload.id)}
        if workload.is_service:
            taken = set(before.values())
            ranks = [next(rank for rank in count() if rank not in taken)]
        else:
            ranks = list(range(workload.job.nodes.min))
        if not start(state, state.workloads[workload.id], ranks):
            return []
        seated = [member for member in state.members(workload.id) if member.id not in before]
        if not preempting and any(member.stage is Stage.NOMINATED for member in seated):
            state.roll_back(mark)
            return []
        return [member.node for member in seated]
