"""How much more a workload's queue may take."""

from collections.abc import Mapping
from copy import copy
from typing import Literal

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Cause, Outcome
from tidelane.core.state.queues import Charge, Flavor, QuotaAccount
from tidelane.model.records import AdmissionHold, Workload
from tidelane.model.specs.queue import ANY_MODEL, CPU, MEMORY

Amounts = Mapping[QuotaAccount, int]
NO_AMOUNTS: Amounts = {}


class Headroom:
    """What is left under each limit, less what has been taken for the members placed so far.

    With `planned`, quota that others are about to release counts as free.
    """

    def __init__(
        self, state: ClusterState, workload: Workload, planned: bool, withheld: Amounts = NO_AMOUNTS
    ) -> None:
        self._queue, self._shape = state.queues[workload.spec.queue], workload.shape
        self._planned, self._withheld, self._placed = planned, withheld, dict[QuotaAccount, int]()
        self._may_borrow = may_borrow(workload)

    def copy(self) -> "Headroom":
        twin = copy(self)
        twin._placed = dict(self._placed)
        return twin

    def shortfall(self, charge: Charge, members: int = 1) -> dict[QuotaAccount, int]:
        """By how much so many members would pass each limit."""
        return {
            account: excess
            for account, amount in charge.limited
            if (excess := self._held(account) + amount * members - account.limit) > 0
        }

    def obstacle(self, charge: Charge, members: int = 1) -> Outcome | None:
        for account, amount in charge.limited:
            if self._held(account) + amount * members > account.limit:
                return Outcome(Cause.QUOTA, account)
        if not self._may_borrow:
            debits = charge.guaranteed.get(self._queue.name, [])
            over = [
                a
                for a, amount in debits
                if a.unpreemptible + self._placed.get(a, 0) + amount * members > a.guarantee
            ]
            if len(over) == len(debits) if charge.has_gpus else over:
                return Outcome(Cause.CANNOT_BORROW, over[0] if over else self._queue.gpus)
        return None

    def obstacle_on(self, model: str, gpu_milli: int) -> Outcome | None:
        return self.obstacle(self._queue.charge(self._shape, model, gpu_milli))

    def take(self, model: str, gpu_milli: int) -> bool:
        charge = self._queue.charge(self._shape, model, gpu_milli)
        if self.obstacle(charge):
            return False
        for account, amount in charge.debits:
            self._placed[account] = self._placed.get(account, 0) + amount
        return True

    def _held(self, account: QuotaAccount) -> int:
        held = account.planned if self._planned else account.now + account.nominated
        return held + self._withheld.get(account, 0) + self._placed.get(account, 0)


def may_borrow(workload: Workload) -> bool:
    """What is borrowed must be able to go back, so work that never yields must fit the guarantee.

    The queue's other work does not count against it, since that can be reclaimed.
    """
    return workload.spec.preemption != "never" or workload.by_admin


def is_limited(state: ClusterState, workload: Workload) -> bool:
    return state.queues[workload.spec.queue].limited or not may_borrow(workload)


def flavors_of(state: ClusterState, workload: Workload, members: int) -> list[Flavor]:
    """A gang may also mix models. Then only what counts on every model is known beforehand."""
    shape, queue = workload.shape, workload.spec.queue
    flavors = state.queues.flavors(queue, shape)
    if len(flavors) == 1 or members == 1:
        return flavors
    return [*flavors, Flavor(None, state.queues[queue].charge(shape, "", shape.gpus * shape.milli))]


def quota_obstacle(
    state: ClusterState, workload: Workload, members: int, headroom: Headroom
) -> Outcome | None:
    """What is in the way, if no flavor is within quota."""
    first = None
    for flavor in flavors_of(state, workload, members):
        if (obstacle := headroom.obstacle(flavor.charge, members)) is None:
            return None
        first = first or obstacle
    return first


def unit_of(state: ClusterState, quota_key: str) -> str:
    """What follows an amount of this resource in a sentence."""
    if state.capacity.counts_gpus(quota_key):
        return "GPUs" if quota_key == ANY_MODEL else f"{quota_key} GPUs"
    return {CPU: "cores", MEMORY: "of memory"}.get(quota_key, quota_key.lower())


def admission_hold_on(
    state: ClusterState, workload: Workload, bars: Literal["renting", "starting"] = "starting"
) -> AdmissionHold | None:
    for hold in state.holds.values():
        if hold.bars == bars and hold.owner in ("", workload.owner):
            path = state.queues[workload.spec.queue].path
            if not hold.queue or any(queue.name == hold.queue for queue in path):
                return hold
    return None
