"""A service's replicas by what they are good for, kept up to date as records change.

A replica that spans nodes is listed by its first member, whose stage is that of them all.
"""

from collections import deque

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.states import LEAVING, STAGE_RESOURCES, Stage
from tidelane.model.units import MINUTE, SECOND

LEADS_REMEMBERED = 16
_UNDER_WAY = frozenset({Stage.STARTING, Stage.RESTORING})
_AWAKE = (
    frozenset(stage for stage, terms in STAGE_RESOURCES.items() if terms.planned.compute) - LEAVING
)


def computes(allocation: Allocation) -> bool:
    return STAGE_RESOURCES[allocation.stage].planned.compute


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
        """Of an older version, or on a node that is being drained or is reserved."""
        self.set_of: dict[str, ReplicaSet] = {}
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
        self.changed: dict[str, None] = {}
        """Services that have to be looked at again."""
        state.watch(Allocation, self._allocation_changed)
        state.watch(Node, self._node_changed)
        state.watch(Workload, self._workload_changed)

    def __getitem__(self, service: str) -> ReplicaIndex:
        if (index := self.by_service.get(service)) is None:
            index = self.by_service[service] = ReplicaIndex()
            self.changed[service] = None
            for replica in (each for each in self._state.members(service) if not each.member):
                self._file(index, None, replica)
                if replica.stage is Stage.RUNNING and not replica.order:
                    index.time_arrival(replica, woke=False)
        return index

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        record = after or before
        if record and not record.member and (index := self.by_service.get(record.workload)):
            self._moved(index, before, after)

    def _node_changed(self, _: Node | None, node: Node | None) -> None:
        if node:
            for allocation in self._state.node_infos[node.id].allocations.values():
                if index := self.by_service.get(allocation.workload):
                    self._file_again(index, self._state.gang(allocation))
            self.changed |= dict.fromkeys(self.by_service)

    def _workload_changed(self, before: Workload | None, after: Workload | None) -> None:
        if before and (index := self.by_service.get(before.id)):
            self.changed[before.id] = None
            if after and after.version != before.version:
                self._file_again(index, self._state.members(after.id))

    def _file_again(self, index: ReplicaIndex, allocations: list[Allocation]) -> None:
        for replica in allocations:
            if not replica.member:
                self._file(index, replica, replica)

    def _moved(
        self, index: ReplicaIndex, before: Allocation | None, after: Allocation | None
    ) -> None:
        self._file(index, before, after)
        if after is None:
            index.ordered_ns.pop(before.id if before else "", None)
        elif after.stage in _AWAKE and not (before and before.stage in _AWAKE):
            index.ordered_ns[after.id] = after.since_ns
        elif before and after.stage is Stage.RUNNING and after.id in index.ordered_ns:
            index.time_arrival(after, woke=before.stage is not Stage.STARTING)

    def _file(
        self, index: ReplicaIndex, before: Allocation | None, after: Allocation | None
    ) -> None:
        was = replicas = None
        if before and (was := index.set_of.pop(before.id, None)):
            was.remove(before)
        if after and (replicas := self._set_for(index, after)):
            index.set_of[after.id] = replicas
            replicas.add(after)
        # Progress on the way to being ready changes no target.
        record = after or before
        if record and (replicas is not was or not (after and after.stage in _UNDER_WAY)):
            self.changed[record.workload] = None

    def _set_for(self, index: ReplicaIndex, replica: Allocation) -> ReplicaSet | None:
        node, service = self._state.nodes[replica.node], self._state.workloads[replica.workload]
        if replica.stage in LEAVING or node.silent:
            return None
        gang = self._state.gang(replica) if replica.size > 1 else (replica,)
        if (
            any(self._state.nodes[each.node].draining for each in gang)
            or replica.displaced
            or replica.version != service.version
        ):
            return index.outgoing
        if replica.stage in _AWAKE:
            return index.awake
        return index.asleep if replica.stage is Stage.OFFLOADED else index.going_to_sleep
