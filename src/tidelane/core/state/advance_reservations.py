"""Which nodes are spoken for ahead of time, by an advance reservation or a drain."""

from tidelane.core.state.store import StateStore
from tidelane.model.records import Node
from tidelane.model.reservations import AdvanceReservation, ReservationState
from tidelane.model.units import NEVER


class AdvanceReservations:
    def __init__(self, store: StateStore) -> None:
        self.all = store.table(AdvanceReservation)
        self.live: dict[str, AdvanceReservation] = {}
        """Those that have not ended."""
        self.on_node: dict[str, list[AdvanceReservation]] = {}
        """The same by node, soonest first. While it is empty, the scheduler asks nothing more."""
        self.drain_deadlines: dict[str, int] = {}
        self._node_sets: dict[tuple[str, ...], frozenset[str]] = {}
        for reservation in self.all.values():
            self._reservation_changed(None, reservation)
        for node in store.nodes.values():
            self._node_changed(None, node)
        store.watch(AdvanceReservation, self._reservation_changed)
        store.watch(Node, self._node_changed)

    def nodes_of(self, reservations: list[AdvanceReservation]) -> frozenset[str]:
        if (key := tuple(each.id for each in reservations)) not in self._node_sets:
            self._node_sets[key] = frozenset(name for each in reservations for name in each.nodes)
        return self._node_sets[key]

    def _reservation_changed(
        self, before: AdvanceReservation | None, after: AdvanceReservation | None
    ) -> None:
        self._node_sets.clear()
        if before and self.live.pop(before.id, None):
            for name in before.nodes:
                self.on_node[name] = [each for each in self.on_node[name] if each.id != before.id]
                if not self.on_node[name]:
                    del self.on_node[name]
        if after and after.state is not ReservationState.ENDED:
            self.live[after.id] = after
            for name in after.nodes:
                here = [*self.on_node.get(name, ()), after]
                self.on_node[name] = sorted(here, key=lambda each: (each.start_ns, each.id))

    def _node_changed(self, before: Node | None, after: Node | None) -> None:
        if before:
            self.drain_deadlines.pop(before.id, None)
        if after and after.drain_by_ns != NEVER:
            self.drain_deadlines[after.id] = after.drain_by_ns
