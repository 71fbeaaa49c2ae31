"""A service's replicas by what they are good for, kept up to date as records change."""

from collections import deque

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Allocation, Node, Record, Workload
from tidelane.model.states import LEAVING, STAGE_RESOURCES, Stage
from tidelane.model.units import MINUTE, SECOND

LEADS_REMEMBERED = 16
_UNDER_WAY = frozenset({Stage.STARTING, Stage.RESTORING})
_AWAKE = (
    frozenset(stage for stage, terms in STAGE_RESOURCES.items() if terms.planned.compute) - LEAVING
)


class ReplicaSet:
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


class ReplicaIndex:
    def __init__(self) -> None:
        self.awake = ReplicaSet()
        """Ready or on their way. Those count as supply, or each report would start more."""
        self.going_to_sleep, self.asleep = ReplicaSet(), ReplicaSet()
        self.outgoing = ReplicaSet()
        """Of an older version, or on a node that is being drained."""
        self.changed = True
        self.shelves: dict[str, ReplicaSet] = {}
        self.ordered_ns: dict[str, int] = {}
        self.wakes_ns: deque[int] = deque(maxlen=LEADS_REMEMBERED)
        self.starts_ns: deque[int] = deque(maxlen=LEADS_REMEMBERED)
        self.wake_ns, self.start_ns = 5 * SECOND, MINUTE
        """From the order to readiness, the leaving of others included: the longest of late."""

    @property
    def size(self) -> int:
        return self.awake.count + self.going_to_sleep.count + self.asleep.count

    def time_arrival(self, replica: Allocation, woke: bool) -> None:
        took_ns = replica.since_ns - self.ordered_ns.pop(replica.id, replica.started_ns)
        if woke:
            self.wakes_ns.append(took_ns)
            self.wake_ns = max(self.wakes_ns)
        else:
            self.starts_ns.append(took_ns)
            self.start_ns = max(self.starts_ns)


class ReplicaIndexes:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.by_service: dict[str, ReplicaIndex] = {}
        state.watchers.append(self._swapped)

    def __getitem__(self, service: str) -> ReplicaIndex:
        if (index := self.by_service.get(service)) is None:
            index = self.by_service[service] = ReplicaIndex()
            for replica in self._state.members(service):
                self._shelve(index, None, replica)
                if replica.stage is Stage.RUNNING and not replica.order:
                    index.time_arrival(replica, woke=False)
        return index

    def _swapped(self, before: Record | None, after: Record | None) -> None:
        record = after or before
        if type(record) is Allocation:
            if index := self.by_service.get(record.workload):
                assert isinstance(before, Allocation | None)
                self._moved(index, before, record if after else None)
        elif isinstance(after, Node):
            for replica in self._state.node_infos[after.id].allocations.values():
                if index := self.by_service.get(replica.workload):
                    self._shelve(index, replica, replica)
            for index in self.by_service.values():
                index.changed = True
        elif isinstance(before, Workload) and (index := self.by_service.get(before.id)):
            index.changed = True
            if isinstance(after, Workload) and after.version != before.version:
                for replica in self._state.members(after.id):
                    self._shelve(index, replica, replica)

    def _moved(
        self, index: ReplicaIndex, before: Allocation | None, after: Allocation | None
    ) -> None:
        self._shelve(index, before, after)
        if after is None:
            index.ordered_ns.pop(before.id if before else "", None)
        elif after.stage in _AWAKE and not (before and before.stage in _AWAKE):
            index.ordered_ns[after.id] = after.since_ns
        elif before and after.stage is Stage.RUNNING and after.id in index.ordered_ns:
            index.time_arrival(after, woke=before.stage is not Stage.STARTING)

    def _shelve(
        self, index: ReplicaIndex, before: Allocation | None, after: Allocation | None
    ) -> None:
        was = shelf = None
        if before and (was := index.shelves.pop(before.id, None)):
            was.remove(before)
        if after and (shelf := self._shelf_for(index, after)):
            index.shelves[after.id] = shelf
            shelf.add(after)
        # Progress on the way to being ready changes no plan.
        index.changed |= shelf is not was or not (after and after.stage in _UNDER_WAY)

    def _shelf_for(self, index: ReplicaIndex, replica: Allocation) -> ReplicaSet | None:
        node, service = self._state.nodes[replica.node], self._state.workloads[replica.workload]
        if replica.stage in LEAVING or node.silent:
            return None
        if node.draining or replica.version != service.version:
            return index.outgoing
        if replica.stage in _AWAKE:
            return index.awake
        return index.asleep if replica.stage is Stage.OFFLOADED else index.going_to_sleep
