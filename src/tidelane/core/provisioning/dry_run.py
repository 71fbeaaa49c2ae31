"""Placing work on nodes that are not there yet, with the real scheduler, and then undoing it.

So quota, selectors and topology decide what is rented exactly as they decide what runs.
"""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from tidelane.core.preemption.claim import USUAL, Claim, Grounds
from tidelane.core.provisioning.advance_reservations import assign_nodes
from tidelane.core.provisioning.offers import expected
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.scheduling.migration import Migrations
from tidelane.core.scheduling.near_data import place_as_if_fetched
from tidelane.core.state.pools import Pool
from tidelane.model.fleet import Machine, MachineStage, Offer
from tidelane.model.records import Node, Workload
from tidelane.model.reports import Contact
from tidelane.model.states import Stage
from tidelane.model.units import NEVER

UPCOMING = (MachineStage.REQUESTED, MachineStage.STARTING)


class DryRun:
    def __init__(self, scheduler: Scheduler, migrations: Migrations) -> None:
        self._scheduler, self.migrations = scheduler, migrations
        self.state, self.pools = scheduler.state, scheduler.state.pools
        self.tries = 0
        self._avoided: Set[str] = frozenset()

    @contextmanager
    def avoiding(self, nodes: Set[str]) -> Iterator[None]:
        """For work that runs already: it keeps off these nodes, and preempts nobody."""
        self._avoided = nodes
        try:
            yield
        finally:
            self._avoided = frozenset()

    def add_node(self, pool: Pool, offer: Offer, machine: Machine) -> None:
        """As if the machine had joined."""
        state, duration_ns = self.state, pool.spec.max_duration
        hardware = expected(state, pool, offer, machine.id)
        labels = dict.fromkeys(offer.alike, machine.request) | dict(hardware.labels)
        hardware = replace(hardware, labels=tuple(sorted(labels.items())))
        expires_ns = min(NEVER if duration_ns is None else state.now + duration_ns, offer.ends_ns)
        node = state.nodes.get(machine.id)
        if node and not node.silent:
            state.put(node.uncordoned())
        elif not (node and state.node_infos[node.id].allocations):
            node = Node(machine.id, hardware, hardware, Contact(), machine.pool, expires_ns)
            state.put(replace(node, rent_micro=machine.rent_micro))
        assign_nodes(state)  # A reservation may take it as soon as it joins.

    def add_upcoming_nodes(self) -> None:
        for pool in self.pools.by_name.values():
            offers = {offer.name: offer for offer in pool.offers or ()}
            for machine in self.pools.machines_of(pool.spec.name):
                if machine.stage in UPCOMING and machine.leave_by_ns == NEVER:
                    self.add_node(pool, offers.get(machine.offer, Offer("")), machine)

    def schedule(self, workload: Workload, preempting: bool = True) -> list[str]:
        """Start the job, or one more replica. Returns its nodes, or none if it does not fit."""
        state, mark = self.state, self.state.mark()
        self.tries += 1
        preempting = preempting and not self._avoided
        before = {member.id for member in state.members(workload.id)}
        workload, grounds = state.workloads[workload.id], USUAL if preempting else Grounds.NONE
        claim = Claim(
            workload, workload.spec.nodes.min, grounds, excluded=self._avoided, dry_run=True
        )
        if workload.spec.data:
            may_fetch = partial(state.data.is_worth_a_node, workload, state.now)
            place_as_if_fetched(self._scheduler, claim, may_fetch)
        elif self._scheduler.try_schedule(claim).blocked:
            return []
        placed = [member for member in state.members(workload.id) if member.id not in before]
        if not preempting and any(member.stage is Stage.NOMINATED for member in placed):
            state.roll_back(mark)
            return []
        return [member.node for member in placed]
