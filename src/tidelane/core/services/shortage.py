"""What one service may take from its equals when it cannot have a replica otherwise.

A service loses a replica that it wants only to one with requests waiting. It loses one that is in
use only if it then still holds as much as the other, so neither can take that replica back.
"""

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial

from tidelane.core.preemption.claim import Claim, Grounds
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.targets import Target
from tidelane.core.state.pending import Cause, Outcome
from tidelane.model.records import Allocation, Workload

Attempt = Callable[[Claim], Outcome]


class _Taking(IntEnum):
    SURPLUS = 0
    """Replicas beyond the other's target, except its last."""
    IDLE = 1
    """Also those that its requests in hand do not fill."""
    FAIR_SHARE = 2
    """Also busy ones, until both hold equally many GPUs beyond their minimums."""


class Shortage:
    def __init__(self, scheduler: Scheduler, targets: Mapping[str, Target]) -> None:
        self._state, self._scheduler, self._targets = scheduler.state, scheduler, targets

    def try_surplus(self, claim: Claim) -> Outcome:
        """The attempt to schedule, in which others' surplus gives way if nothing else does."""
        outcome = self._scheduler.try_schedule(claim)
        if outcome.blocked not in (Cause.NO_ROOM, Cause.QUOTA):
            return outcome
        taken = self._take(claim, _Taking.SURPLUS)
        return outcome if taken.blocked else taken

    def try_idle(self, claim: Claim) -> Outcome:
        return self._take(claim, _Taking.IDLE)

    def try_fair_share(self, claim: Claim) -> Outcome:
        return self._take(claim, _Taking.FAIR_SHARE)

    def _take(self, claim: Claim, taking: _Taking) -> Outcome:
        state, service, changes = self._state, claim.workload, len(self._state.changes)
        if taking > _Taking.SURPLUS and not is_short(self._targets[service.id]):
            return _NO_ROOM
        floors = partial(self._floor, service, taking)
        if not any(
            self._targets[id_].index.awake.count > floors(state.workloads[id_])
            for id_ in self._in_the_way(claim)
            if id_ != service.id and id_ in self._targets
        ):
            return _NO_ROOM
        grounds = Grounds.PRIORITY | Grounds.EXTRAS
        outcome = self._scheduler.try_schedule(
            claim._replace(grounds=grounds, essential=True, floors=floors)
        )
        for record in (change.record for change in state.changes[changes:]):
            if isinstance(record, Allocation) and record.workload != service.id:
                other = self._targets.get(record.workload)
                if other and other.index.awake.count < other.awake:
                    other.give_way(state.now)
        return outcome

    def _in_the_way(self, claim: Claim) -> set[str]:
        if not claim.placements:
            return set(self._targets)
        infos = (self._state.node_infos[placement.node] for placement in claim.placements)
        return {each.workload for info in infos for each in info.allocations.values()}

    def _floor(self, service: Workload, taking: _Taking, other: Workload) -> int:
        if (target := self._targets.get(other.id)) is None:
            return 0
        minimum = other.service.replicas.min
        if taking is _Taking.SURPLUS:
            return max(target.awake, 1)
        if taking is _Taking.IDLE or not other.gang_milli:
            return max(target.in_use, minimum)
        extras = self._targets[service.id].index.awake.count + 1 - service.service.replicas.min
        fair = minimum + max(-(-extras * service.gang_milli // other.gang_milli), 0)
        return max(min(target.in_use, fair), minimum)


def is_short(target: Target) -> bool:
    """Whether requests wait for a replica that is not yet on its way."""
    return target.index.awake.count < target.in_use


_NO_ROOM = Outcome(Cause.NO_ROOM)
