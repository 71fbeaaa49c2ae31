"""The one order in which jobs get their turn. `why` counts the jobs ahead by it too."""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import IntEnum
from heapq import heappop, heappush
from typing import NamedTuple

from tidelane.core.quota.borrowing import entitlement_now
from tidelane.core.quota.fair_share import share_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import Queue
from tidelane.model.records import Workload


class Kind(IntEnum):
    RESUMING = 0
    INTERACTIVE = 1
    BATCH = 2
    CPU_ONLY = 3


class Turn(NamedTuple):
    """A job's place within its queue. Lower goes first, field by field."""

    offline: bool
    minus_priority: int
    kind: Kind
    without_reservation: bool
    number: int
    job: Workload


class QueueTurn(NamedTuple):
    """A queue's place among the others, by the job at its head."""

    offline: bool
    minus_entitlement: int
    minus_priority: int
    kind: Kind
    without_reservation: bool
    shares: list[float]
    """From the top of the tree down."""
    number: int


def yields_to_gpu_jobs(state: ClusterState, job: Workload) -> bool:
    """Jobs without GPUs must not take the cores of idle GPUs. One may, so that none starves."""
    return not job.shape.gpus and state.queues[job.spec.queue].cpu_only_allocations > 0


class JobOrder:
    def __init__(
        self, state: ClusterState, pending: Iterable[Workload], resuming: Iterable[Workload] = ()
    ) -> None:
        self._state, pending = state, list(pending)
        self._gpus_are_wanted = any(job.shape.gpus for job in pending)
        self._by_queue: dict[str, list[Turn]] = {}
        self._queue_turns: dict[str, QueueTurn] = {}
        self._shares: dict[Queue, float] = {}
        for job in pending:
            self.add(job)
        for job in resuming:
            heappush(self._by_queue.setdefault(job.spec.queue, []), self.turn_of(job, True))
        asking = {each for name in self._by_queue for each in state.queues[name].path}
        children = Counter(queue.spec.parent for queue in asking)
        self._contested = {queue for queue in asking if children[queue.spec.parent] > 1}
        """Queues with a sibling that has jobs too. The shares of others do not matter."""

    def add(self, job: Workload) -> None:
        heappush(self._by_queue.setdefault(job.spec.queue, []), self.turn_of(job))

    def __iter__(self) -> Iterator[Turn]:
        """What a job takes in its turn counts before the next is chosen."""
        state, by_queue, turns = self._state, self._by_queue, self._queue_turns
        while by_queue:
            for name in by_queue if len(by_queue) > 1 else ():
                if name not in turns:
                    turns[name] = self.queue_turn_of(by_queue[name][0])
            name = min(turns, key=turns.__getitem__) if len(by_queue) > 1 else next(iter(by_queue))
            turn, changes = heappop(by_queue[name]), len(state.changes)
            if not by_queue[name]:
                del by_queue[name]
            turns.pop(name, None)
            yield turn
            if len(state.changes) != changes:
                path = state.queues[name].path
                for queue in path:
                    self._shares.pop(queue, None)
                if state.queues.have_guarantees or not self._contested.isdisjoint(path[:-1]):
                    turns.clear()

    def turn_of(self, job: Workload, resuming: bool = False) -> Turn:
        spec, alike = job.job, self._state.pending.class_of.get(job.id)
        if resuming:
            kind = Kind.RESUMING
        elif spec.idle_timeout is not None:
            kind = Kind.INTERACTIVE
        elif self._gpus_are_wanted and yields_to_gpu_jobs(self._state, job):
            kind = Kind.CPU_ONLY
        else:
            kind = Kind.BATCH
        holds = alike and alike.reservation and alike.reservation.holding and alike.head is job
        return Turn(spec.tier == "offline", -spec.priority, kind, not holds, job.number, job)

    def queue_turn_of(self, turn: Turn) -> QueueTurn:
        state, shares = self._state, self._shares
        offline, minus_priority, kind, without_reservation, number, job = turn
        path = state.queues[job.spec.queue].path
        for queue in path:
            if queue not in shares:
                shares[queue] = share_of(state, queue) if queue in self._contested else 0
        entitlement = entitlement_now(state, job) if state.queues.have_guarantees else 0
        by_share = [shares[queue] for queue in path]
        return QueueTurn(
            offline, -entitlement, minus_priority, kind, without_reservation, by_share, number
        )
