"""A service's replicas by what they are good for, kept up to date as records change."""

from collections import deque

from tidelane.core.state.state import State
from tidelane.model.records import Allocation, Node, Record, Workload
from tidelane.model.states import LEAVING, TERMS, Stage
from tidelane.model.units import MINUTE, SECOND

LEADS_REMEMBERED = 16
_UNDER_WAY = frozenset({Stage.STARTING, Stage.RESTORING})
_AWAKE = frozenset(stage for stage, terms in TERMS.items() if terms.planned.compute) - LEAVING


class Shelf:
    """Replicas by node."""

    def __init__(self) -> None:
        self.on: dict[str, dict[str, Allocation]] = {}
        self.count = 0

    def add(self, replica: Allocation) -> None:
        self.on.setdefault(replica.node, {})[replica.id] = replica
        self.count += 1

    def remove(self, replica: Allocation) -> None:
        del self.on[replica.node][replica.id]
        if not self.on[replica.node]:
            del self.on[replica.node]
        self.count -= 1

    def all(self) -> list[Allocation]:
        return [replica for replicas in self.on.values() for replica in replicas.values()]


class Roster:
    def __init__(self) -> None:
        self.awake = Shelf()
        """Ready or on their way. Those count as supply, or each report would start more."""
        self.dozing, self.asleep = Shelf(), Shelf()
        self.outgoing = Shelf()
        """Of an older version, or on a node that is being drained."""
        self.changed = True
        self.shelves: dict[str, Shelf] = {}
        self.ordered_ns: dict[str, int] = {}
        self.wakes_ns: deque[int] = deque(maxlen=LEADS_REMEMBERED)
        self.starts_ns: deque[int] = deque(maxlen=LEADS_REMEMBERED)
        self.wake_ns, self.start_ns = 5 * SECOND, MINUTE
        """From the order to readiness, the leaving of others included: the longest of late."""

    @property
    def size(self) -> int:
        return self.awake.count + self.dozing.count + self.asleep.count

    def time_arrival(self, replica: Allocation, woke: bool) -> None:
        took_ns = replica.since_ns - self.ordered_ns.pop(replica.id, replica.started_ns)
        if woke:
            self.wakes_ns.append(took_ns)
            self.wake_ns = max(self.wakes_ns)
        else:
            self.starts_ns.append(took_ns)
            self.start_ns = max(self.starts_ns)


class Rosters:
    def __init__(self, state: State) -> None:
        self._state = state
        self.by_service: dict[str, Roster] = {}
        state.watchers.append(self._swapped)

    def __getitem__(self, service: str) -> Roster:
        if (roster := self.by_service.get(service)) is None:
            roster = self.by_service[service] = Roster()
            for replica in self._state.members(service):
                self._shelve(roster, None, replica)
                if replica.stage is Stage.RUNNING and not replica.order:
                    roster.time_arrival(replica, woke=False)
        return roster

    def _swapped(self, before: Record | None, after: Record | None) -> None:
        record = after or before
        if type(record) is Allocation:
            if roster := self.by_service.get(record.workload):
                assert isinstance(before, Allocation | None)
                self._moved(roster, before, record if after else None)
        elif isinstance(after, Node):
            for replica in self._state.rooms[after.id].allocations.values():
                if roster := self.by_service.get(replica.workload):
                    self._shelve(roster, replica, replica)
            for roster in self.by_service.values():
                roster.changed = True
        elif isinstance(before, Workload) and (roster := self.by_service.get(before.id)):
            roster.changed = True
            if isinstance(after, Workload) and after.version != before.version:
                for replica in self._state.members(after.id):
                    self._shelve(roster, replica, replica)

    def _moved(self, roster: Roster, before: Allocation | None, after: Allocation | None) -> None:
        self._shelve(roster, before, after)
        if after is None:
            roster.ordered_ns.pop(before.id if before else "", None)
        elif after.stage in _AWAKE and not (before and before.stage in _AWAKE):
            roster.ordered_ns[after.id] = after.since_ns
        elif before and after.stage is Stage.RUNNING and after.id in roster.ordered_ns:
            roster.time_arrival(after, woke=before.stage is not Stage.STARTING)

    def _shelve(self, roster: Roster, before: Allocation | None, after: Allocation | None) -> None:
        was = shelf = None
        if before and (was := roster.shelves.pop(before.id, None)):
            was.remove(before)
        if after and (shelf := self._shelf_for(roster, after)):
            roster.shelves[after.id] = shelf
            shelf.add(after)
        # Progress on the way to being ready changes no plan.
        roster.changed |= shelf is not was or not (after and after.stage in _UNDER_WAY)

    def _shelf_for(self, roster: Roster, replica: Allocation) -> Shelf | None:
        node, service = self._state.nodes[replica.node], self._state.workloads[replica.workload]
        if replica.stage in LEAVING or node.silent:
            return None
        if node.draining or replica.version != service.version:
            return roster.outgoing
        if replica.stage in _AWAKE:
            return roster.awake
        return roster.asleep if replica.stage is Stage.OFFLOADED else roster.dozing
