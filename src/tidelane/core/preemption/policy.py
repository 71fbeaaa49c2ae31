"""Whom a claim may preempt.

Two things must hold. The claim has grounds against the victim, and leaves the victim's queue its
guarantee. And it is strictly above the victim in `precedence`, which is what rules out loops.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tidelane.core.lifecycle.transitions import can_shrink, staying
from tidelane.core.preemption.claim import Claim, Grounds
from tidelane.core.preemption.cost import Victim, ladder
from tidelane.core.preemption.victim_index import VictimClass
from tidelane.core.quota.borrowing import Guarantees, entitlement_now
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import priority_of
from tidelane.core.state.queues import Charge, QuotaAccount
from tidelane.core.state.resources import grant_mib, residue_mib
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape
from tidelane.model.states import LEAVING, STAGE_RESOURCES, Entitlement, Stage
from tidelane.model.units import NEVER


class Precedence(NamedTuple):
    """An order that every preemption climbs.

    Each one replaces allocations with one that is higher than all of them. While the inputs stand
    still there are only so many values, so preemption ends, whatever the queues, models and
    priorities are. An entitlement may have gone stale, so each workload may overrule one, once.
    Between services' extras there is a further order, which `services/shortage.py` keeps.
    """

    online: bool
    entitlement: Entitlement
    priority: int
    essential: bool
    """Not an elastic job's or a service's extra."""
    seniority: int


def precedence(workload: Workload, entitlement: Entitlement, essential: bool) -> Precedence:
    online, priority = priority_of(workload)
    return Precedence(online, entitlement, priority, essential, -workload.number)


def is_backfill_for(holder: Workload, job: Workload) -> bool:
    """Whether the job can pass one that waits, and later step aside for it without losing work."""
    offloads = job.spec.offload != "none" and job.spec.preemption == "suspend"
    smaller = job.gang_milli < holder.gang_milli
    return offloads and smaller and job.number > holder.number and not job.is_service


def might_preempt(state: ClusterState, claim: Claim) -> bool:
    """A quick test that is false for most pending jobs in a full cluster."""
    lowest, own, grounds = state.lowest_priority, priority_of(claim.workload), claim.grounds
    if lowest is None or not grounds:
        return False
    if lowest < own and Grounds.PRIORITY in grounds:
        return True
    if state.queues.have_guarantees and entitlement_now(state, claim.workload, claim.members):
        return True
    return lowest <= own and bool(grounds & _AGAINST_EQUALS)


_AGAINST_EQUALS = Grounds.EXTRAS | Grounds.BACKFILLERS | Grounds.AGE


class PreemptionPolicy:
    """For one claim on one flavor, since a guarantee holds only for the models that it names."""

    def __init__(self, state: ClusterState, claim: Claim, charge: Charge) -> None:
        workload = self.claimant = claim.workload
        self.state, self.priority = state, priority_of(workload)
        self.deadline_ns = workload.service.deadline if workload.is_service else NEVER
        self._grounds, self._essential = set(claim.grounds), claim.essential
        self._floors, self._on_given_devices = claim.floors, bool(claim.placements)
        reclaims = Grounds.GUARANTEE in self._grounds
        self._guarantees = Guarantees(state, workload, charge, claim.members, reclaims)

    def considers(self, alike: VictimClass) -> bool:
        """Whether `allows` can be true of any allocation of the class."""
        own, grounds = self.priority, self._grounds
        if not alike.preemptible or alike.priority.online != own.online:
            return alike.preemptible and own.online and Grounds.PRIORITY in grounds
        if alike.priority != own:
            outranks = alike.priority < own and Grounds.PRIORITY in grounds
        else:
            smaller = alike.offloads and alike.gang_milli < self.claimant.gang_milli
            extras = alike.elastic and Grounds.EXTRAS in grounds
            outranks = extras or (smaller and Grounds.BACKFILLERS in grounds)
        if not self.state.queues.have_guarantees:
            return outranks
        owed = self._guarantees.is_owed_by(alike.queue)
        return (outranks or owed) and self._guarantees.may_spare(alike.queue, alike.has_gpus)

    def allows(self, allocation: Allocation) -> bool:
        return self._entitlement_over(allocation, _NOBODY) is not None

    def entitlement_for(self, victims: Sequence[Victim]) -> Entitlement | None:
        """What the claim must be recorded with, or None if it may not have them all together."""
        needed, taken = Entitlement.NONE, _Taken(Counter(), Counter())
        # Smallest first, since only the last victim may take a borrower below its guarantee.
        for victim in sorted(victims, key=lambda victim: victim.gpus):
            if (entitlement := self._entitlement_over(victim.allocation, taken)) is None:
                return None
            needed = max(needed, entitlement)
            taken.gangs[victim.allocation.workload] += 1
            if victim.priority.online == self.priority.online and self.state.queues.have_guarantees:
                for account, amount in self.state.queues.charge_of(victim.allocation).debits:
                    taken.quota[account] += amount * victim.members
        return needed

    def ladder(self, allocation: Allocation) -> list[Victim]:
        return ladder(self.state, allocation, self.deadline_ns, self.claimant.is_service)

    def _entitlement_over(self, allocation: Allocation, taken: "_Taken") -> Entitlement | None:
        state, own = self.state, self.priority
        other = state.workloads[allocation.workload]
        if other.spec.preemption == "never" or other.id == self.claimant.id:
            return None
        if allocation.stage in LEAVING:
            return None
        if priority_of(other).online != own.online:
            return Entitlement.NONE if own.online and Grounds.PRIORITY in self._grounds else None
        is_extra = self._is_extra(other, allocation, taken)
        outranks, queue = self._outranks(other, allocation, is_extra), other.spec.queue
        owed = self._guarantees.is_owed_by(queue)
        if not (outranks or owed):
            return None
        if state.queues.have_guarantees:
            spare = self._guarantees.spare(allocation, taken.quota)
            lost = 1 if is_extra and not other.is_service else len(staying(state, allocation))
            # A reclaim takes whole gangs while the queue borrows. Priority stops at its guarantee.
            if spare <= 0 or (spare < lost and not owed):
                return None
        entitled = allocation.entitlement if self.claimant.has_overruled else Entitlement.NONE
        needed = Entitlement.NONE if outranks and not entitled else self._guarantees.entitlement
        if queue == self.claimant.spec.queue:
            needed = max(needed, entitled)  # It takes the victim's place in the guarantee.
        mine = precedence(self.claimant, needed, self._essential)
        return needed if mine > precedence(other, entitled, not is_extra) else None

    def _outranks(self, other: Workload, allocation: Allocation, is_extra: bool) -> bool:
        grounds, claimant = self._grounds, self.claimant
        if (theirs := priority_of(other)) != self.priority:
            return theirs < self.priority and Grounds.PRIORITY in grounds
        return (
            (Grounds.EXTRAS in grounds and is_extra)
            or (Grounds.BACKFILLERS in grounds and self._steps_aside(other, allocation))
            or (Grounds.AGE in grounds and other.number > claimant.number and not other.is_service)
        )

    def _steps_aside(self, other: Workload, allocation: Allocation) -> bool:
        if not is_backfill_for(self.claimant, other):
            return False
        if Grounds.CROWDED in self._grounds:
            return True
        # Sleepers stay for good, so it is worth waiting only for jobs to take their leftovers away.
        info, shape = self.state.node_infos[allocation.node], self.claimant.shape
        crowded = {index for index in allocation.devices if _is_crowded(info, index, shape)}
        return not crowded or not any(
            each.stage is Stage.OFFLOADED
            and each.workload not in self.state.services
            and not crowded.isdisjoint(each.devices)
            for each in info.allocations.values()
        )

    def _is_extra(self, other: Workload, allocation: Allocation, taken: "_Taken") -> bool:
        state, gone = self.state, taken.gangs[other.id]
        if other.is_service:
            leaders = (replica for replica in state.members(other.id) if not replica.member)
            awake = [each for each in leaders if STAGE_RESOURCES[each.stage].planned.compute]
            floor = max(self._floors(other) if self._floors else 0, other.service.replicas.min)
            if self._floors and not self._on_given_devices:
                # Only so many on a node are on offer, or a plan would take all from one service.
                later = (r for r in awake if r.node == allocation.node and r.rank > allocation.rank)
                gone = max(gone, len(list(later)))
            return len(awake) - gone > floor
        if other.id not in state.elastic or self._floors:
            return False
        return can_shrink(state, allocation, len(staying(state, allocation)) - gone)


def _is_crowded(info: NodeInfo, index: int, shape: Shape) -> bool:
    """Whether what one more offload leaves on the card would be too much for the shape."""
    empty, card_mib = info.empty.cards[index], info.node.hardware.devices[index].memory_mib
    left_mib = empty.sleeper_mib - info.planned.cards[index].sleeper_mib
    return 0 < left_mib > empty.spare_mib - residue_mib(card_mib) - grant_mib(shape, card_mib)


class _Taken(NamedTuple):
    """From the victims that come before this one in a plan."""

    quota: Counter[QuotaAccount]
    gangs: Counter[str]
    """By workload."""


_NOBODY = _Taken(Counter(), Counter())
