"""The one attempt to schedule, for jobs, replicas and dry runs alike."""

from collections.abc import Callable

from msgspec.structs import replace

from tidelane.core.lifecycle.transitions import allocate, transition
from tidelane.core.placement.feasibility import Feasibility, suits, waits_for_data
from tidelane.core.placement.search import Placer
from tidelane.core.preemption.claim import Claim
from tidelane.core.preemption.cost import price_of
from tidelane.core.preemption.policy import might_preempt
from tidelane.core.preemption.search import Preemption, Preemptor
from tidelane.core.quota.limits import Headroom, admission_hold_on, is_limited, quota_obstacle
from tidelane.core.scheduling.reservations import Reservations
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import SCHEDULED, Cause, Outcome, priority_of
from tidelane.core.state.resources import Placement, fits
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, Stage

RentsInstead = Callable[[Workload, int], bool]
"""Whether a workload should wait for a new node, and not cost its victims so much GPU time."""


class Scheduler:
    def __init__(self, state: ClusterState, rents_instead: RentsInstead) -> None:
        self.state, self._rents_instead = state, rents_instead
        self.placer = Placer(state)
        self.feasibility = Feasibility(state)
        self.preemptor = Preemptor(state, self.placer)
        self.reservations = Reservations(state, self.placer, self.preemptor.index)

    def try_schedule(self, claim: Claim) -> Outcome:
        """Start or nominate all the members of a claim, or else change nothing and say why."""
        state, workload = self.state, claim.workload
        if state.holds and not claim.resuming and admission_hold_on(state, workload):
            return Outcome(Cause.ADMISSION_HOLD)
        over_quota = None
        if is_limited(state, workload):
            headroom = Headroom(state, workload, planned=False)
            over_quota = quota_obstacle(state, workload, claim.members, headroom)
        may_be_free = not (over_quota or claim.placements)
        has_room = may_be_free and self.placer.has_room_with_data(workload)
        if has_room and (placements := self._find_free(claim)):
            allocate(state, workload, placements, Stage.STARTING)
            return SCHEDULED
        if preemption := self._preempt(claim, bool(over_quota)):
            self._nominate(claim, preemption)
            return SCHEDULED
        if not self.feasibility.has_nodes_for(workload):
            return Outcome(Cause.UNSCHEDULABLE)
        if workload.spec.data and not over_quota and waits_for_data(state, workload):
            return Outcome(Cause.DATA)
        return over_quota or (self._why_not_in_free_room(claim) if has_room else _NO_ROOM)

    def without_evicting(self, attempt: Callable[[Claim], Outcome], claim: Claim) -> Outcome:
        """Takes the attempt back if a job would lose work by it."""
        state, mark = self.state, self.state.mark()
        outcome = attempt(claim)
        changed = (change.after for change in state.changes[mark.changes :])
        for stopped in [a for a in changed if isinstance(a, Allocation) and a.stage in LEAVING]:
            if stopped.workload not in state.services:
                state.roll_back(mark)
                return _NO_ROOM
        return outcome

    def _find_free(self, claim: Claim) -> list[Placement]:
        state, workload = self.state, claim.workload
        withheld, headroom = self.reservations.withheld_from(claim), None
        if is_limited(state, workload):
            headroom = Headroom(state, workload, False, withheld.quota)
        excluded = withheld.nodes.union(claim.excluded) if claim.excluded else withheld.nodes
        return self.placer.find(workload, claim.members, claim.max_members, excluded, headroom)

    def _preempt(self, claim: Claim, over_quota: bool) -> Preemption | None:
        """Room that others are leaving anyway is found here too, with no victim."""
        state, workload, mark = self.state, claim.workload, self.state.mark()
        if claim.placements:
            if not all(self._is_usable(placement, claim) for placement in claim.placements):
                return None
        elif not might_preempt(state, claim) and (over_quota or not self._room_is_coming(claim)):
            return None
        withheld = self.reservations.withheld_from(claim, preempting=True)
        claim = claim._replace(excluded=withheld.nodes.union(claim.excluded))
        if (preemption := self.preemptor.make_room(claim, withheld.quota)) is None:
            return None
        if workload.is_service or claim.placements:
            return preemption
        if not preemption.victims and over_quota:
            return None  # The job that releases the quota may queue for it again, further ahead.
        if self._rents_instead(workload, price_of(preemption.victims).cost_ns):
            state.roll_back(mark)
            return None
        return preemption

    def _nominate(self, claim: Claim, preemption: Preemption) -> None:
        state, entitlement, workload = self.state, preemption.entitlement, claim.workload
        entitled = (v for v in preemption.victims if v.allocation.entitlement)
        if any(victim.priority.online == priority_of(workload).online for victim in entitled):
            workload = state.put(replace(state.workloads[workload.id], has_overruled=True))
        if not claim.resuming:
            allocate(state, workload, preemption.placements, Stage.NOMINATED, entitlement)
        for member in claim.resuming:
            offloaded = member.stage is Stage.OFFLOADED
            stage = Stage.RESTORE_PENDING if offloaded else Stage.UNPAUSE_PENDING
            transition(state, replace(member, entitlement=entitlement), stage, member.cause)

    def _is_usable(self, placement: Placement, claim: Claim) -> bool:
        info = self.state.node_infos.get(placement.node)
        if info is None or max(placement.devices, default=-1) >= len(info.node.hardware.devices):
            return False
        return info.open if claim.resuming else suits(self.state, info, claim.workload)

    def _room_is_coming(self, claim: Claim) -> bool:
        infos, shape = self.state.in_transit.values(), claim.workload.shape
        return any(fits(info.planned, info.node.hardware, shape) for info in infos)

    def _why_not_in_free_room(self, claim: Claim) -> Outcome:
        """One member would fit. See where all would go without reservations and quota."""
        state, workload = self.state, claim.workload
        withheld, limited = self.reservations.withheld_from(claim), is_limited(state, workload)
        if not (withheld.by or limited):
            return _NO_ROOM
        headroom = Headroom(state, workload, planned=False) if limited else None
        if placements := self.placer.find(workload, claim.members, 0, claim.excluded, headroom):
            return withheld.outcome_for(placements)
        if limited and self.placer.find(workload, claim.members, 0, claim.excluded):
            headroom = Headroom(state, workload, planned=False)
            for _, charge in state.queues.flavors(workload.spec.queue, workload.shape):
                if obstacle := headroom.obstacle(charge, claim.members):
                    return obstacle
        return _NO_ROOM


_NO_ROOM = Outcome(Cause.NO_ROOM)
