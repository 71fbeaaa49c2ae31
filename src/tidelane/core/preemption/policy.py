"""Whom a workload may displace. Priority, reclaim and defragmentation differ only in this."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tidelane.core.preemption.cost import Rung, Victim, ladder
from tidelane.core.preemption.victim_index import VictimClass
from tidelane.core.quota.borrowing import borrowed, branches, is_owed
from tidelane.core.quota.limits import gpu_milli
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Priority, priority_of
from tidelane.core.state.queues import gpus_of
from tidelane.model.records import Allocation, Workload
from tidelane.model.units import NEVER

UNTOUCHED: Mapping[str, int] = {}
"""Milli-GPUs taken from each queue, before any victim is chosen."""


def might_displace_anyone(state: ClusterState, rank: Priority) -> bool:
    lowest = state.lowest_priority
    return lowest is not None and (lowest < rank or state.queues.have_guarantees)


class PreemptionPolicy:
    """Online work displaces any offline work. Within a tier, a higher priority displaces a lower
    and a queue takes back its guarantee, but neither takes what another queue is guaranteed.
    """

    def __init__(self, state: ClusterState, claimant: Workload) -> None:
        self.state, self.claimant, self.rank = state, claimant, priority_of(claimant)
        self.queues = state.queues
        self.queue = self.queues[claimant.spec.queue]
        self.within_ns = claimant.service.deadline if claimant.is_service else NEVER
        self._known: dict[tuple[str, Priority, bool], bool] = {}

    def might_displace_anyone(self) -> bool:
        return might_displace_anyone(self.state, self.rank)

    def over_party(self, party: VictimClass) -> bool:
        """Whether `over` can be true of any of its allocations."""
        if not party.preemptible:
            return False
        key = party.queue, party.rank, party.rank < self.rank or self._over_equals(party)
        if key not in self._known:
            models = self.state.capacity.gpus or ("",)
            self._known[key] = any(self._spare(*key, model) > 0 for model in models)
        return self._known[key]

    def over(self, allocation: Allocation, taken: Mapping[str, int] = UNTOUCHED) -> int:
        """It may go while its queue gives up fewer milli-GPUs than this, beyond those `taken`."""
        other = self.state.workloads[allocation.workload]
        if other.spec.preemption == "never" or other.id == self.claimant.id:
            return 0
        if other.id in self.state.secured:
            return 0
        rank = priority_of(other)
        outranks = rank < self.rank or (rank == self.rank and self._over_equal(other, allocation))
        if not self.queues.have_guarantees:
            return self._spare(other.spec.queue, rank, outranks, "")
        model = gpus_of(self.state, allocation)[0]
        spare = self._spare(other.spec.queue, rank, outranks, model, taken)
        if 0 < spare < NEVER and not self._is_owed_by(other.spec.queue, model):
            # Below its guarantee the victim's queue could reclaim, and the two would take turns.
            spare -= self.ladder(allocation)[0].milli - 1
        return max(spare, 0)

    def ladder(self, allocation: Allocation) -> list[Victim]:
        return ladder(self.state, allocation, self.within_ns, may_pause=self.claimant.is_service)

    def overreaches(self, victims: Sequence[Victim]) -> bool:
        """Whether some victim would go after its queue had stopped borrowing."""
        if len(victims) < 2 or not self.queues.have_guarantees:
            return False
        taken = Counter[str]()
        for victim in sorted(victims, key=lambda victim: victim.milli):
            if not self.over(victim.allocation, taken):
                return True
            if victim.rank[0] == self.rank[0]:
                spec = self.state.workloads[victim.allocation.workload].spec
                taken.update({queue.name: victim.milli for queue in self.queues[spec.queue].path})
        return False

    def _over_equals(self, party: VictimClass) -> bool:
        return False

    def _over_equal(self, other: Workload, allocation: Allocation) -> bool:
        return False

    def _spare(
        self,
        queue: str,
        rank: Priority,
        outranks: bool,
        model: str,
        taken: Mapping[str, int] = UNTOUCHED,
    ) -> int:
        if rank[0] != self.rank[0]:
            return NEVER if self.rank[0] else 0
        if not self.queues.have_guarantees:
            return NEVER if outranks else 0
        if outranks or self._is_owed_by(queue, model):
            return borrowed(branches(self.queue, self.queues[queue])[1], model, self.rank[0], taken)
        return 0

    def _is_owed_by(self, queue: str, model: str) -> bool:
        mine, _ = branches(self.queue, self.queues[queue])
        return is_owed(mine, model, gpu_milli(self.claimant), self.rank[0])


class Returning(PreemptionPolicy):
    """A parked job also displaces younger jobs of its rank, which moved in while it was away.

    Otherwise small jobs would fill a gang's GPUs one by one, and keep it out for good.
    """

    def _over_equal(self, other: Workload, allocation: Allocation) -> bool:
        return other.number > self.claimant.number and not other.is_service


class Levelling(PreemptionPolicy):
    """A job also takes the nodes that elastic gangs of its rank hold beyond their least."""

    def might_displace_anyone(self) -> bool:
        return True

    def _over_equals(self, party: VictimClass) -> bool:
        return party.rank == self.rank and party.elastic

    def _over_equal(self, other: Workload, allocation: Allocation) -> bool:
        return other.id in self.state.elastic and self.ladder(allocation)[0].rung is Rung.SHRINK


class Seniority(PreemptionPolicy):
    """A job that has waited long also displaces those that it let pass, which lose nothing."""

    def might_displace_anyone(self) -> bool:
        return True

    def _over_equals(self, party: VictimClass) -> bool:
        return party.rank == self.rank and party.offloads and self._is_larger(party.width_milli)

    def _over_equal(self, other: Workload, allocation: Allocation) -> bool:
        return self.lets_pass(other)

    def lets_pass(self, other: Workload) -> bool:
        spec = other.spec
        offloads = spec.offload != "none" and spec.preemption == "suspend" and not other.is_service
        return (
            offloads and other.number > self.claimant.number and self._is_larger(gpu_milli(other))
        )

    def _is_larger(self, other_milli: int) -> bool:
        return other_milli < gpu_milli(self.claimant)
