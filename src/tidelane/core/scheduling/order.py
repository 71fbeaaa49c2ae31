"""The order in which jobs get their turn.

Online before offline; then queues that are owed their guarantee; then by priority; then parked and
interactive jobs; then by fair share, from the top of the tree down; then by age.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush

from tidelane.core.quota.fair_share import share_of
from tidelane.core.quota.limits import gpu_milli
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Workload

Turn = tuple[bool, int, int, int, Workload]
Standing = tuple[bool, bool, int, int, list[float], int]

RETURNING, INTERACTIVE, BATCH = range(3)


class JobOrder:
    def __init__(
        self, state: ClusterState, waiting: Iterable[Workload], parked: Iterable[Workload]
    ):
        self._state, self._queues = state, state.queues
        self._by_queue: dict[str, list[Turn]] = {}
        self._standings: dict[str, Standing] = {}
        self._shares: dict[str, float] = {}
        self._changes = len(state.changes)
        for job in waiting:
            self._by_queue.setdefault(job.spec.queue, []).append(_turn(job))
        for job in parked:
            self._by_queue.setdefault(job.spec.queue, []).append(_turn(job, RETURNING))
        for turns in self._by_queue.values():
            heapify(turns)
        asking = {each for name in self._by_queue for each in self._queues[name].path}
        children = Counter(queue.spec.parent for queue in asking)
        self._contested = {queue for queue in asking if children[queue.spec.parent] > 1}
        """Queues with a sibling that is waiting too. The shares of others do not matter."""

    def add(self, job: Workload) -> None:
        heappush(self._by_queue.setdefault(job.spec.queue, []), _turn(job))
        self._standings.pop(job.spec.queue, None)

    def __iter__(self) -> Iterator[tuple[Workload, bool]]:
        """Each job, and whether it is to return to its own devices."""
        while self._by_queue:
            queue = next(iter(self._by_queue)) if len(self._by_queue) == 1 else self._first()
            turn = heappop(self._by_queue[queue])
            if not self._by_queue[queue]:
                del self._by_queue[queue]
            self._standings.pop(queue, None)
            yield turn[4], turn[2] == RETURNING
            self._served(queue)

    def _served(self, name: str) -> None:
        if self._changes != len(self._state.changes):
            self._changes = len(self._state.changes)
            path = self._queues[name].path
            for queue in path:
                self._shares.pop(queue.name, None)
            if self._queues.have_guarantees or not self._contested.isdisjoint(path[:-1]):
                self._standings.clear()

    def _first(self) -> str:
        for name in self._by_queue.keys() - self._standings.keys():
            self._standings[name] = self._standing(name)
        return min(self._standings, key=self._standings.__getitem__)

    def _standing(self, name: str) -> Standing:
        offline, priority, kind, number, job = self._by_queue[name][0]
        path, owed, shares = self._queues[name].path, False, self._shares
        for queue in path:
            if queue.name not in shares:
                shares[queue.name] = share_of(self._state, queue) if queue in self._contested else 0
        if self._queues.have_guarantees and (milli := gpu_milli(job)):
            owed = any(a.planned + milli <= a.guarantee for q in path for a in q.accounts)
        return offline, not owed, priority, kind, [shares[q.name] for q in path], number


def _turn(job: Workload, kind: int | None = None) -> Turn:
    spec = job.job
    if kind is None:
        kind = BATCH if spec.idle_timeout is None else INTERACTIVE
    return spec.tier == "offline", -spec.priority, kind, job.number, job
