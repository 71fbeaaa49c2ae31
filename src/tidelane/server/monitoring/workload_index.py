"""Workloads by state, so that a page of fifty never costs a walk over fifty thousand."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tidelane.core.queries import ClusterState, is_paused_by_requests, state_of
from tidelane.model.changes import Change
from tidelane.model.events import Measured
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.states import WorkloadState

REMEMBERED_ENDINGS = 1000


class Entry(NamedTuple):
    state: WorkloadState
    type: str
    queue: str
    words: str
    """What a filter looks in."""


def words_of(workload: Workload) -> str:
    return f"{workload.owner}/{workload.name} {workload.spec.queue} {workload.id}".lower()


class WorkloadIndex:
    """A commit only notes what changed. The work is done later, outside the scheduler's step."""

    def __init__(self, state: ClusterState, ended: Iterable[Workload]) -> None:
        self.state = state
        self.entries: dict[str, Entry] = {}
        """Those that have not ended, in the order of submission."""
        self.by_state: dict[WorkloadState, dict[str, Entry]] = {s: {} for s in WorkloadState}
        """Each in the order in which they came to that state."""
        self.counts: Counter[tuple[str, WorkloadState]] = Counter()
        self._pending: Counter[str] = Counter()
        self.ended = deque(ended, REMEMBERED_ENDINGS)
        self._stale = dict.fromkeys(
            sorted(state.workloads, key=lambda w: state.workloads[w].number)
        )

    def pending_by_queue(self) -> Counter[str]:
        """A queue counts those of the queues below it."""
        totals: Counter[str] = Counter()
        for queue in self.state.queues.all():
            totals.update({above.name: self._pending[queue.name] for above in queue.path})
        return totals

    def note(self, changes: list[Change]) -> None:
        for change in changes:
            record, before = change.record, change.before
            if isinstance(record, Allocation):
                self._stale[record.workload] = None
            elif isinstance(record, Workload):
                self._stale[record.id] = None
                if record.finished_ns and not (isinstance(before, Workload) and before.finished_ns):
                    self.ended.append(record)
            elif isinstance(record, Node) and (info := self.state.node_infos.get(record.id)):
                self._stale |= dict.fromkeys(a.workload for a in info.allocations.values())

    def note_heartbeat(self, measured: Measured) -> None:
        """Requests pause a job, and let it go on, with no change to any record."""
        paused = self.by_state[WorkloadState.PAUSED]
        for load in measured.loads:
            member = self.state.allocations.get(load.allocation)
            if member and (member.workload in paused or is_paused_by_requests(self.state, member)):
                self._stale[member.workload] = None

    def catch_up(self) -> Iterator[None]:
        """Yields wherever it may be interrupted."""
        stale, self._stale = self._stale, {}
        # Whether a service has room is no record either, and services are few.
        for id_ in stale | dict.fromkeys(self.state.services):
            self._recount(id_)
            yield

    def _recount(self, id_: str) -> None:
        workload, before = self.state.workloads.get(id_), self.entries.get(id_)
        after = None
        if workload and workload.finished_ns is None:
            spec = workload.spec
            after = Entry(state_of(self.state, workload), spec.type, spec.queue, words_of(workload))
        if before == after:
            return
        if before:
            del self.by_state[before.state][id_]
            self.counts[before.type, before.state] -= 1
            self._pending[before.queue] -= before.state is WorkloadState.PENDING
        if after:
            self.entries[id_] = self.by_state[after.state][id_] = after
            self.counts[after.type, after.state] += 1
            self._pending[after.queue] += after.state is WorkloadState.PENDING
        else:
            del self.entries[id_]
