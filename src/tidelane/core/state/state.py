"""Every record, with an undo log: try, mark, roll back."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import Any, TypeVar, cast

from tidelane.core.state.grouping import Grouping
from tidelane.core.state.room import Room
from tidelane.core.state.waiting import Waiting
from tidelane.model.changes import Change, Notice
from tidelane.model.records import Allocation, Declaration, Node, Record, Workload
from tidelane.model.reports import DeviceLoad, Load
from tidelane.model.specs.base import Spec
from tidelane.model.states import AWAITING_ROOM, SET_ASIDE
from tidelane.model.units import MINUTE, NEVER

R = TypeVar("R", bound=Record)
S = TypeVar("S", bound=Spec)
T = TypeVar("T")
Mark = tuple[int, int]

KEEP_FINISHED_NS = MINUTE
"""After this a finished workload is found only in the store's archive."""


def due_ns(record: Record) -> int:
    """When a record next needs attention although nothing has happened."""
    if isinstance(record, Allocation):
        return min(record.deadline_ns, record.ends_ns)
    if isinstance(record, Workload):
        if record.finished_ns is not None:
            return record.finished_ns + KEEP_FINISHED_NS
        return record.not_before_ns or NEVER
    return NEVER


class State:
    """`put` and `drop` are the only ways to change a record, and they keep every index true."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.now = 0
        self._tables: dict[type[Record], dict[str, Any]] = defaultdict(dict)
        self.nodes = self.table(Node)
        self.workloads = self.table(Workload)
        self.allocations = self.table(Allocation)
        self.declarations = self.table(Declaration)

        self.rooms: dict[str, Room] = {}
        self.services: dict[str, None] = {}
        self.waiting = Waiting()
        self.by_name: Grouping[tuple[str, str]] = Grouping()
        self.arrays: Grouping[str] = Grouping()
        self.dependents: Grouping[str] = Grouping()
        self.awaiting_room: Grouping[str] = Grouping()
        """Allocations that have been promised room, by workload."""
        self.set_aside: Grouping[str] = Grouping()
        """Paused and offloaded allocations, by workload."""
        self._members: dict[str, dict[str, Allocation]] = {}
        self.last_number = 0
        self.watchers: list[Callable[[Record | None, Record | None], None]] = []
        """Indexes kept elsewhere. Each sees every swap of records, roll-backs included."""

        # Measurements and what is learned from them are not journaled; they come again.
        self.loads: dict[str, Load] = {}
        self.device_loads: dict[str, tuple[DeviceLoad, ...]] = {}
        self.obstacles: dict[str, str] = {}
        """Why a service has fewer replicas than it wants."""
        self._parts: dict[Callable[[State], Any], Any] = {}

        self.changes: list[Change] = []
        self.notices: list[Notice] = []
        self._timers: list[tuple[int, bool, str]] = []
        self._alarms: dict[str, int] = {}
        for record in sorted(records, key=lambda r: (isinstance(r, Allocation), r.id)):
            self._swap(None, record)

    def table(self, kind: type[R]) -> dict[str, R]:
        return self._tables[kind]

    def records(self) -> list[Record]:
        return [record for table in self._tables.values() for record in table.values()]

    def part(self, make: Callable[["State"], T]) -> T:
        """The one instance of an index or memory that is kept elsewhere, made on first use."""
        if make not in self._parts:
            self._parts[make] = make(self)
        return cast(T, self._parts[make])

    def declared(self, kind: type[S]) -> list[S]:
        specs = (d.spec for d in self.declarations.values() if isinstance(d.spec, kind))
        return sorted(specs, key=lambda spec: spec.name)

    def members(self, workload: str) -> list[Allocation]:
        """A workload's allocations, by rank."""
        members = self._members.get(workload)
        return sorted(members.values(), key=lambda a: a.rank) if members else []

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
        return len(self.changes), len(self.notices)

    def roll_back(self, mark: Mark) -> None:
        while len(self.changes) > mark[0]:
            change = self.changes.pop()
            self._swap(change.after, change.before)
        del self.notices[mark[1] :]

    def set_alarm(self, purpose: str, at_ns: int) -> None:
        """Ask for a step at a time. It replaces the last alarm of that purpose."""
        if at_ns == NEVER:
            self._alarms.pop(purpose, None)
        else:
            self._alarms[purpose] = at_ns

    def pop_alarms(self) -> list[str]:
        rung = [purpose for purpose, at_ns in self._alarms.items() if at_ns <= self.now]
        for purpose in rung:
            del self._alarms[purpose]
        return rung

    def next_due_ns(self) -> int:
        timer_ns = self._timers[0][0] if self._next_timed() else NEVER
        return min(timer_ns, min(self._alarms.values(), default=NEVER))

    def pop_due(self) -> Record | None:
        record = self._next_timed()
        if record is None or self._timers[0][0] > self.now:
            return None
        heappop(self._timers)
        return record

    def _next_timed(self) -> Record | None:
        while self._timers:
            at_ns, is_allocation, id_ = self._timers[0]
            record = (self.allocations if is_allocation else self.workloads).get(id_)
            if record and due_ns(record) == at_ns:
                return record
            heappop(self._timers)
        return None

    def _swap(self, before: Any, after: Any) -> None:
        record = after or before
        kind = type(record)
        if after:
            self._tables[kind][record.id] = after
            at_ns = due_ns(after)
            if at_ns != NEVER and not (before and due_ns(before) == at_ns):
                heappush(self._timers, (at_ns, kind is Allocation, record.id))
        else:
            del self._tables[kind][record.id]
        if kind is Allocation:
            self._index_allocation(record, before, after)
        elif kind is Workload:
            self._index_workload(before, after)
        elif kind is Node:
            self._index_node(record, after is not None)
        for watcher in self.watchers:
            watcher(before, after)

    def _index_node(self, node: Node, exists: bool) -> None:
        if not exists:
            del self.rooms[node.id]
        elif room := self.rooms.get(node.id):
            room.describe(node)
        else:
            self.rooms[node.id] = Room(node)

    def _index_workload(self, before: Workload | None, after: Workload | None) -> None:
        if before:
            self.waiting.discard(before)
            for dependency in before.waits_for:
                self.dependents.discard(dependency.workload, before.id)
            if not after:
                self.by_name.discard((before.owner, before.spec.name), before.id)
                self.arrays.discard(before.array, before.id)
                self.services.pop(before.id, None)
        if after:
            if not before:
                self.by_name.add((after.owner, after.spec.name), after.id)
                if after.array:
                    self.arrays.add(after.array, after.id)
                self.last_number = max(self.last_number, after.number)
            for dependency in after.waits_for:
                self.dependents.add(dependency.workload, after.id)
            if after.is_service and after.outcome is None:
                self.services[after.id] = None
            else:
                self.services.pop(after.id, None)
            self._line_up(after)

    def _index_allocation(
        self, record: Allocation, before: Allocation | None, after: Allocation | None
    ) -> None:
        self.rooms[record.node].swap(before, after)
        for grouping, stages in ((self.awaiting_room, AWAITING_ROOM), (self.set_aside, SET_ASIDE)):
            if after and after.stage in stages:
                grouping.add(record.workload, record.id)
            elif before and before.stage in stages:
                grouping.discard(record.workload, record.id)
        members = self._members.setdefault(record.workload, {})
        if after:
            members[record.id] = after
        else:
            del members[record.id]
            if not members:
                del self._members[record.workload]
        if not (before and after):
            self._line_up(self.workloads[record.workload])

    def _line_up(self, workload: Workload) -> None:
        barred = workload.outcome or workload.held or workload.not_before_ns or workload.waits_for
        if barred or workload.is_service or workload.id in self._members:
            self.waiting.discard(workload)
        else:
            self.waiting.add(workload)
