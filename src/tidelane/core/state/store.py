"""Every record, with an undo log (try, mark, roll back) and the times at which something is due."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import Any, NamedTuple, TypeVar

from tidelane.model.changes import Change, TimelineEvent
from tidelane.model.records import (
    AdmissionHold,
    Allocation,
    Declaration,
    JobArray,
    Node,
    Record,
    Submitted,
    Workload,
)
from tidelane.model.specs.base import Spec
from tidelane.model.units import MINUTE, NEVER

R = TypeVar("R", bound=Record)
S = TypeVar("S", bound=Spec)
Watcher = Callable[[R | None, R | None], None]

KEEP_FINISHED_NS = MINUTE
"""After this a finished workload is found only in the store's archive."""


def due_ns(record: Record) -> int:
    """When a record next needs attention although nothing has happened."""
    if isinstance(record, Allocation):
        return min(record.deadline_ns, record.ends_ns)
    if isinstance(record, Workload):
        return record.not_before_ns or NEVER
    return record.reopens_ns if isinstance(record, Node) else NEVER


_TIMED = (Workload, Allocation, Node)


class Mark(NamedTuple):
    """A point to roll back to."""

    changes: int
    timeline: int
    needs_scheduling: bool


class Alarm(NamedTuple):
    at_ns: int
    schedules: bool
    """Whether pending jobs get another look then."""


class StateStore:
    """`put` and `drop` are the only ways to change a record, and they keep every index true."""

    def __init__(self) -> None:
        self.now = 0
        self._tables: dict[type[Record], dict[str, Any]] = defaultdict(dict)
        self.nodes = self.table(Node)
        self.workloads = self.table(Workload)
        self.arrays = self.table(JobArray)
        self.allocations = self.table(Allocation)
        self.declarations = self.table(Declaration)
        self.holds = self.table(AdmissionHold)

        self.swaps = 0
        self.needs_scheduling = True
        """Whether anything has changed since the last cycle that could let a pending job start."""
        self._watchers: dict[type[Record], list[Watcher[Any]]] = defaultdict(list)

        self.changes: list[Change] = []
        self.timeline: list[TimelineEvent] = []
        self._timers: list[tuple[int, int, str]] = []
        self._finished: list[tuple[int, str]] = []
        """A heap of the times at which finished work is forgotten."""
        self._alarms: dict[str, Alarm] = {}

    def table(self, kind: type[R]) -> dict[str, R]:
        return self._tables[kind]

    def watch(self, kind: type[R], watcher: Watcher[R]) -> None:
        """It is given each record before and after every change, roll-backs included."""
        self._watchers[kind].append(watcher)

    def load(self, records: Iterable[Record]) -> None:
        for record in records:
            self._swap(None, record)

    def records(self) -> list[Record]:
        return [record for table in self._tables.values() for record in table.values()]

    def submitted(self, id_: str) -> Submitted | None:
        return self.workloads.get(id_) or self.arrays.get(id_)

    def declared(self, kind: type[S]) -> list[S]:
        specs = (d.spec for d in self.declarations.values() if isinstance(d.spec, kind))
        return sorted(specs, key=lambda spec: spec.name)

    def put(self, record: R) -> R:
        before = self._tables[type(record)].get(record.id)
        if before != record:
            self.changes.append(Change(before, record))
            self._swap(before, record)
        return record

    def drop(self, record: Record) -> None:
        before = self._tables[type(record)][record.id]
        self.changes.append(Change(before, None))
        self._swap(before, None)

    def mark(self) -> Mark:
        return Mark(len(self.changes), len(self.timeline), self.needs_scheduling)

    def roll_back(self, mark: Mark) -> None:
        while len(self.changes) > mark.changes:
            change = self.changes.pop()
            self._swap(change.after, change.before)
        del self.timeline[mark.timeline :]
        self.needs_scheduling = mark.needs_scheduling

    def set_alarm(self, purpose: str, at_ns: int, schedules: bool = False) -> None:
        """Ask for a step at a time. It replaces the last alarm of that purpose."""
        if at_ns == NEVER:
            self._alarms.pop(purpose, None)
        else:
            self._alarms[purpose] = Alarm(at_ns, schedules)

    def ring_alarms(self) -> None:
        for purpose in [p for p, alarm in self._alarms.items() if alarm.at_ns <= self.now]:
            self.needs_scheduling |= self._alarms.pop(purpose).schedules

    def next_due_ns(self) -> int:
        timer_ns = self._timers[0][0] if self._next_timed() else NEVER
        if self._finished:
            timer_ns = min(timer_ns, self._finished[0][0])
        return min(timer_ns, min(self._alarms.values()).at_ns) if self._alarms else timer_ns

    def pop_due(self) -> Record | None:
        record = self._next_timed()
        if record is None or self._timers[0][0] > self.now:
            return None
        heappop(self._timers)
        return record

    def forget_finished(self, limit: int) -> None:
        """Drop up to `limit` workloads and arrays that finished long enough ago."""
        for _ in range(limit):
            if not self._finished or self._finished[0][0] > self.now:
                return
            at_ns, id_ = heappop(self._finished)
            record = self.submitted(id_)
            if record and record.finished_ns == at_ns - KEEP_FINISHED_NS:  # Or it was rolled back.
                self.drop(record)

    def _next_timed(self) -> Record | None:
        while self._timers:
            at_ns, kind, id_ = self._timers[0]
            record: Record | None = self._tables[_TIMED[kind]].get(id_)
            if record and due_ns(record) == at_ns:
                return record
            heappop(self._timers)
        return None

    def _swap(self, before: Any, after: Any) -> None:
        record = after or before
        kind = type(record)
        self.swaps += 1
        if after:
            self._tables[kind][record.id] = after
            at_ns = due_ns(after)
            if at_ns != NEVER and not (before and due_ns(before) == at_ns):
                heappush(self._timers, (at_ns, _TIMED.index(kind), record.id))
        else:
            del self._tables[kind][record.id]
        if kind is Workload or kind is JobArray:
            if after and after.finished_ns is not None:
                heappush(self._finished, (after.finished_ns + KEEP_FINISHED_NS, record.id))
        elif kind is not Allocation:
            self.needs_scheduling = True
        for watcher in self._watchers[kind]:
            watcher(before, after)
