"""Getting a service the replicas that it lacks: the quickest way first, and the harshest last."""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import islice

from msgspec.structs import replace

from tidelane.core.preemption.claim import Claim
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.colocation import Colocation
from tidelane.core.services.rebalancing import smallest_waiting_job
from tidelane.core.services.shortage import Attempt, Shortage, is_short
from tidelane.core.services.spread import Spread
from tidelane.core.services.targets import Target, claim_for_replica
from tidelane.core.services.waking import wake
from tidelane.core.state.pending import SCHEDULED, Cause, Outcome
from tidelane.model.hosting import is_adopted
from tidelane.model.records import Allocation, Workload

NODES_COMPARED = 8


class ScaleUp:
    def __init__(
        self,
        scheduler: Scheduler,
        targets: Mapping[str, Target],
        colocation: Colocation,
        spread: Spread,
    ) -> None:
        self._state, self._scheduler, self._targets = scheduler.state, scheduler, targets
        self._colocation, self._spread = colocation, spread
        self._shortage = Shortage(scheduler, targets)

    def add_replicas(self, service: Workload, target: Target) -> Outcome:
        shortage, index = self._shortage, target.index
        if index.awake.count >= target.updated:
            return SCHEDULED
        if self._colocation.applies_to(service):
            self._wake(service, self._on_a_quiet_card, only_free=True)
            if not is_short(target):
                # No request waits yet, so a start on a shared card is better than disturbing a job.
                self._start(service, lambda _: Outcome(Cause.NO_ROOM))
            self._wake(service, self._on_a_quiet_card)
            self._wake(service, self._without_evicting)
            if index.awake.count:
                # Those that it has go on serving, so a cold start is better than lost work.
                self._start(service, self._without_evicting)
        self._wake(service, shortage.try_surplus)
        if is_short(target):
            self._wake(service, shortage.try_idle)
            if not index.awake.count:
                self._wake(service, shortage.try_fair_share)
        outcome = self._start(service, shortage.try_surplus)
        if outcome.blocked and is_short(target):
            self._start(service, shortage.try_idle)
            self._wake(service, shortage.try_fair_share)
            self._start(service, shortage.try_fair_share)
        return outcome

    def fill_bare_domains(self, service: Workload, target: Target) -> bool:
        """Returns whether every domain that should have a replica has one."""
        if not (bare := self._spread.bare_domains(service, target)):
            return True
        state, attempt = self._state, self._scheduler.try_schedule
        for nodes in bare:
            if nodes in self._spread.bare_domains(service, target):
                others = state.node_infos.keys() - nodes
                woken = wake(state, target.index, 1, partial(self._wake_one, attempt), others)
                if not (woken or service.not_before_ns):
                    self._start_one(service, attempt, others)
        return not self._spread.bare_domains(service, target)

    def missing(self, target: Target) -> int:
        """One that is going to sleep will be awake again before a new one could be ready."""
        index, since_ns = target.index, self._state.now - target.index.start_ns
        if index.awake.count >= target.updated:
            return 0
        soon = sum(replica.since_ns > since_ns for replica in index.going_to_sleep.all())
        return max(target.updated - index.awake.count - soon, 0)

    def _wake(self, service: Workload, attempt: Attempt, only_free: bool = False) -> None:
        target = self._targets[service.id]
        lacking = target.updated - target.index.awake.count
        wake(self._state, target.index, lacking, partial(self._wake_one, attempt), (), only_free)

    def _wake_one(self, attempt: Attempt, sleeper: Allocation) -> bool:
        claim = self._claim(sleeper.workload).to_resume(self._state.gang(sleeper))
        return not attempt(claim).blocked

    def _on_a_quiet_card(self, claim: Claim) -> Outcome:
        if not self._colocation.has_time_for(claim.resuming[0]):
            return Outcome(Cause.NO_ROOM)
        return self._without_evicting(claim)

    def _without_evicting(self, claim: Claim) -> Outcome:
        return self._scheduler.without_evicting(self._shortage.try_surplus, claim)

    def _start(self, service: Workload, attempt: Attempt) -> Outcome:
        outcome, target = SCHEDULED, self._targets[service.id]
        while self.missing(target) and not (service.not_before_ns or outcome.blocked):
            outcome = self._start_one(service, attempt)
        return outcome

    def _start_one(
        self, service: Workload, attempt: Attempt, excluded: Collection[str] = ()
    ) -> Outcome:
        state, changes = self._state, len(self._state.changes)
        if is_adopted(service.spec) and state.members(service.id):
            return Outcome(Cause.NO_ROOM)
        claim = self._claim(service.id)._replace(excluded=excluded)
        outcome = SCHEDULED if self._joins_a_card(claim) else attempt(claim)
        if service.failures and any(
            isinstance(change.after, Allocation) and change.after.preempted_by == service.id
            for change in state.changes[changes:]
        ):
            state.put(replace(state.workloads[service.id], preempted=True))
        return outcome

    def _joins_a_card(self, claim: Claim) -> bool:
        """A replica has a card to itself while that keeps no job waiting."""
        service, colocation = claim.workload, self._colocation
        if not colocation.applies_to(service):
            return False
        if self._scheduler.placer.has_room(service):
            roomy = islice(self._scheduler.placer.candidates(service), NODES_COMPARED)
            if not smallest_waiting_job(self._state, [info for info, _ in roomy]):
                return False
        load = colocation.load_of(service.id, joining=1)
        return any(
            not self._scheduler.try_schedule(claim._replace(placements=[card.placement])).blocked
            for card in colocation.places_for(service, load, colocation.cards(), claim.excluded)
        )

    def _claim(self, service: str) -> Claim:
        return claim_for_replica(self._state.workloads[service], self._targets[service].index)
