"""Every record, with an undo log: try, mark, roll back."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import permutations
from operator import attrgetter, gt
from typing import Any, TypeVar

from tidelane.core.state.census import Census
from tidelane.core.state.grouping import Grouping
from tidelane.core.state.room import Room
from tidelane.core.state.waiting import Rank, Waiting, rank_of
from tidelane.model.changes import Change, Notice
from tidelane.model.records import Allocation, Declaration, Node, Record, Workload
from tidelane.model.reports import DeviceLoad, Load
from tidelane.model.specs.base import Spec
from tidelane.model.states import AWAITING_ROOM, SET_ASIDE, TERMS, Stage
from tidelane.model.units import MINUTE, NEVER

R = TypeVar("R", bound=Record)
S = TypeVar("S", bound=Spec)
T = TypeVar("T")
Mark = tuple[int, int, bool]
_RANK = attrgetter("rank")

KEEP_FINISHED_NS = MINUTE
"""After this a finished workload is found only in the store's archive."""
ROUND_ALARM = "round: "
"""An alarm whose purpose starts with this has the waiting jobs looked at again."""
_RELEASES = frozenset(
    (a, b)
    for a, b in permutations(Stage, 2)
    if any(map(gt, TERMS[a].now + TERMS[a].planned, TERMS[b].now + TERMS[b].planned))
)
"""Changes of stage that give something up."""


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
        self.census = Census()
        self.swaps = self.node_changes = 0
        self.faulty: dict[str, None] = {}
        """Nodes with a failing device."""
        self.in_transit: dict[str, Room] = {}
        """Nodes whose free room is about to change."""
        self.elastic: dict[str, None] = {}
        """Placed jobs whose size is a range."""
        self.time_limited = self.can_offload = 0
        """How many allocations have a time limit running, and how many are able to offload."""
        self.last_parked_ns = 0
        self._ranks: Counter[Rank] = Counter()
        self._rank_of: dict[str, Rank] = {}
        self.stirred = True
        """Whether anything has changed since the last round that could let a waiting job start."""
        self.change_logs: dict[object, dict[str, None]] = {}
        """For each reader, the nodes whose room has changed since it last emptied its log."""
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
        part: T | None = self._parts.get(make)
        if part is None:
            part = self._parts[make] = make(self)
        return part

    def declared(self, kind: type[S]) -> list[S]:
        specs = (d.spec for d in self.declarations.values() if isinstance(d.spec, kind))
        return sorted(specs, key=lambda spec: spec.name)

    def members(self, workload: str) -> list[Allocation]:
        """A workload's allocations, by rank."""
        members = self._members.get(workload)
        if not members:
            return []
        return sorted(members.values(), key=_RANK) if len(members) > 1 else [*members.values()]

    def is_placed(self, workload: str) -> bool:
        return workload in self._members

    @property
    def lowest_rank(self) -> Rank | None:
        """Of the placed workloads that may be preempted."""
        return min(self._ranks, default=None)

    def room_changed(self, room: Room) -> None:
        name = room.node.id
        for log in self.change_logs.values():
            log[name] = None
        if room.now is room.planned:
            self.in_transit.pop(name, None)
        else:
            self.in_transit[name] = room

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
        return len(self.changes), len(self.notices), self.stirred

    def roll_back(self, mark: Mark) -> None:
        while len(self.changes) > mark[0]:
            change = self.changes.pop()
            self._swap(change.after, change.before)
        del self.notices[mark[1] :]
        self.stirred = mark[2]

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
            self.stirred |= purpose.startswith(ROUND_ALARM)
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
        self.swaps += 1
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
            self._index_node(before, after)
        else:
            self.stirred = True
        for watcher in self.watchers:
            watcher(before, after)

    def _index_node(self, before: Node | None, after: Node | None) -> None:
        self.node_changes += 1
        self.stirred = True
        if before:
            self.census.count(before, -1)
            self.faulty.pop(before.id, None)
            room = self.rooms[before.id]
            if after:
                room.describe(after)
            else:
                del self.rooms[before.id]
        elif after:
            room = self.rooms[after.id] = Room(after)
        if after:
            self.census.count(after, 1)
            if any(device.fault for device in after.hardware.devices):
                self.faulty[after.id] = None
        self.room_changed(room)

    def _index_workload(self, before: Workload | None, after: Workload | None) -> None:
        if before:
            self.stirred |= self.waiting.discard(before)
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
            if after.id in self._members:
                self._rank(after)
                if before and before.held != after.held:
                    self.stirred = True
                    for member in self._members[after.id].values():
                        self.room_changed(self.rooms[member.node])
            self._line_up(after)

    def _index_allocation(
        self, record: Allocation, before: Allocation | None, after: Allocation | None
    ) -> None:
        room = self.rooms[record.node]
        if room.swap(before, after):
            self.room_changed(room)
            self.stirred = self.stirred or (before is not None and self._frees(before, after))
        elif after and after.stage is Stage.RUNNING:
            self.stirred |= record.workload in self.elastic
        if before:
            self.time_limited -= before.ends_ns != NEVER
            self.can_offload -= before.can_offload
            if before.stage in AWAITING_ROOM:
                self.awaiting_room.discard(record.workload, record.id)
            elif before.stage in SET_ASIDE:
                self.set_aside.discard(record.workload, record.id)
        if after:
            self.time_limited += after.ends_ns != NEVER
            self.can_offload += after.can_offload
            if after.stage in AWAITING_ROOM:
                self.awaiting_room.add(record.workload, record.id)
            elif after.stage in SET_ASIDE:
                self.set_aside.add(record.workload, record.id)
                self.last_parked_ns = max(self.last_parked_ns, after.since_ns)
        members = self._members.setdefault(record.workload, {})
        if after:
            members[record.id] = after
        else:
            del members[record.id]
            if not members:
                del self._members[record.workload]
        if not (before and after) and len(members) == (after is not None):
            workload = self.workloads[record.workload]
            self._rank(workload)
            self._line_up(workload)

    def _frees(self, before: Allocation, after: Allocation | None) -> bool:
        if after is None or not (before.stage is Stage.RESTORING and after.stage is Stage.RUNNING):
            return after is None or (before.stage, after.stage) in _RELEASES
        # A sleeper that has woken gives up only the host memory that it slept in.
        hungry = (request.shape.memory_mib for request in self.waiting.lines)
        return before.workload in self.elastic or any(hungry)

    def _rank(self, workload: Workload) -> None:
        """Count a workload among the placed, or stop counting it."""
        if rank := self._rank_of.pop(workload.id, None):
            self._ranks[rank] -= 1
            if not self._ranks[rank]:
                del self._ranks[rank]
        if workload.id not in self._members:
            self.elastic.pop(workload.id, None)
            return
        if workload.spec.preemption != "never":
            rank = self._rank_of[workload.id] = rank_of(workload)
            self._ranks[rank] += 1
        if not workload.is_service and workload.job.nodes.least < workload.job.nodes.most:
            self.elastic[workload.id] = None

    def _line_up(self, workload: Workload) -> None:
        barred = workload.outcome or workload.held or workload.not_before_ns or workload.waits_for
        if barred or workload.is_service or workload.id in self._members:
            self.waiting.discard(workload)
        else:
            self.waiting.add(workload)
