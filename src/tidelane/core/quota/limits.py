"""How much more a workload's queue may take."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import Queue, QuotaAccount
from tidelane.core.state.resources import accepts
from tidelane.model.records import AdmissionHold, Workload
from tidelane.model.units import NEVER, WHOLE_GPU


class Headroom:
    """What is left under each limit, less what has been taken for the members seated so far."""

    def __init__(self, queue: Queue, planned: bool, only_guaranteed: bool) -> None:
        self._queue, self._planned, self._only_guaranteed = queue, planned, only_guaranteed
        self._taken: dict[QuotaAccount, int] = {}

    def held(self, account: QuotaAccount) -> int:
        held = account.planned if self._planned else account.now + account.promised
        return held + self._taken.get(account, 0)

    def binding(self, model: str, milli: int) -> QuotaAccount | None:
        """The account whose limit this much would pass."""
        for account in self._queue.charged_for(model):
            if account.limit != NEVER and self.held(account) + milli > account.limit:
                return account
        return None

    def has(self, model: str, milli: int) -> bool:
        if not milli:
            return True
        if self._only_guaranteed and not any(
            account.covers(model) and self.held(account) + milli <= account.guarantee
            for account in self._queue.accounts
        ):
            return False
        return self.binding(model, milli) is None

    def take(self, model: str, milli: int) -> bool:
        if not self.has(model, milli):
            return False
        for account in self._queue.charged_for(model):
            self._taken[account] = self._taken.get(account, 0) + milli
        return True


def gpu_milli(workload: Workload, members: int = 0) -> int:
    """Of so many members, or else of its smallest gang."""
    members = members or (1 if workload.is_service else workload.job.nodes.min)
    return members * workload.shape.gpus * (workload.shape.milli or WHOLE_GPU)


def is_short_of_quota(state: ClusterState, workload: Workload, members: int = 0) -> bool:
    """Whether its queue will have too little left of every model that it accepts."""
    shape, headroom = workload.shape, headroom_for(state, workload, planned=True)
    if headroom is None or not shape.gpus:
        return False
    milli = gpu_milli(workload, members) if shape.milli else 1
    for model, gpus in state.capacity.gpus.items():
        if gpus and accepts(shape.models, model) and headroom.has(model, milli):
            return False
    return True


def only_guaranteed(workload: Workload) -> bool:
    """Borrowed GPUs must be able to go back, so work that never yields may not borrow."""
    return workload.spec.preemption == "never" and not workload.by_admin


def headroom_for(state: ClusterState, workload: Workload, planned: bool = False) -> Headroom | None:
    """None if nothing limits it. With `planned`, what others are leaving counts as left."""
    queue, guaranteed = state.queues[workload.spec.queue], only_guaranteed(workload)
    return Headroom(queue, planned, guaranteed) if queue.limited or guaranteed else None


def admission_hold_on(
    state: ClusterState, workload: Workload, bars: str = "starting"
) -> AdmissionHold | None:
    for hold in state.table(AdmissionHold).values():
        if hold.bars == bars and hold.owner in ("", workload.owner):
            path = state.queues[workload.spec.queue].path
            if not hold.queue or any(queue.name == hold.queue for queue in path):
                return hold
    return None
