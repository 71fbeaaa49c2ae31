"""Keeping the members of a replica that spans nodes in step.

Its leader cannot finish a request without the followers, and wakes them all with one call. So each
member first prepares for an order, by draining or by waiting for its GPU memory, and reports that.
The barrier opens when all have. At the start it opens when the leader is ready, which tells the
followers that they have loaded too. Nothing is journaled, since agents repeat their reports.
"""

from collections.abc import Iterable

from tidelane.core.queries import ClusterState
from tidelane.model.changes import Change
from tidelane.model.protocol import Barrier
from tidelane.model.records import Allocation, Node
from tidelane.model.reports import Status
from tidelane.model.states import Phase


class ReplicaBarriers:
    def __init__(self) -> None:
        self._prepared: dict[str, int] = {}
        """The last order that each member has prepared for or carried out."""

    def barrier_of(self, state: ClusterState, allocation: Allocation) -> Barrier:
        if not (gang := _replica_gang(state, allocation)):
            return Barrier.OPEN
        if len(gang) < allocation.size:
            return Barrier.BROKEN
        if not allocation.order:
            return Barrier.OPEN if gang[0].id in self._prepared else Barrier.CLOSED
        responding = (member for member in gang if not state.nodes[member.node].silent)
        if all(self._prepared.get(member.id, 0) >= member.order for member in responding):
            return Barrier.OPEN
        return Barrier.CLOSED

    def reported(self, state: ClusterState, node: str, statuses: Iterable[Status]) -> set[str]:
        """Returns the nodes whose barriers may have changed."""
        nodes = set[str]()
        for status in statuses:
            allocation = state.allocations.get(status.allocation)
            if (
                allocation
                and allocation.node == node
                and (gang := _replica_gang(state, allocation))
            ):
                order = max(status.order, status.prepared)
                begun = order or status.phase is Phase.RUNNING
                if begun and order > self._prepared.get(allocation.id, -1):
                    self._prepared[allocation.id] = order
                    nodes.update(member.node for member in gang)
        return nodes

    def changed(self, state: ClusterState, change: Change) -> set[str]:
        """The same when a member has gone, or its node is not responding."""
        before, after = change.before, change.after
        affected: Iterable[Allocation] = ()
        if after is None and isinstance(before, Allocation):
            self._prepared.pop(before.id, None)
            affected = (before,)
        elif isinstance(after, Node) and after.silent and after.id in state.node_infos:
            affected = state.node_infos[after.id].allocations.values()
        return {member.node for each in affected for member in _replica_gang(state, each)}


def _replica_gang(state: ClusterState, allocation: Allocation) -> list[Allocation]:
    """Empty unless it is of a replica that spans nodes."""
    workload = state.workloads.get(allocation.workload) if allocation.size > 1 else None
    return state.gang(allocation) if workload and workload.is_service else []
