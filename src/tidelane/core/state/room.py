"""One node's allocations and what they leave free."""

from tidelane.core.state.free import Free, all_free, book, least
from tidelane.model.records import Allocation, Node
from tidelane.model.states import TERMS


class Room:
    """Keeps two accounts, since a release counts only once it has been observed.

    `now` is what is physically free. `planned` is what will be free when every order in force is
    carried out. Work may start in what both leave, and may be promised what `planned` leaves.
    """

    __slots__ = ("allocations", "labels", "node", "now", "planned")

    def __init__(self, node: Node) -> None:
        self.allocations: dict[str, Allocation] = {}
        self.describe(node)

    def describe(self, node: Node) -> None:
        self.node = node
        self.labels = {"node": node.id, "pool": node.pool, **dict(node.hardware.labels)}
        self.now = self.planned = all_free(node.hardware)
        for allocation in self.allocations.values():
            self._book(allocation, 1)

    @property
    def free(self) -> Free:
        return least(self.now, self.planned)

    @property
    def open(self) -> bool:
        return not self.node.closed and self.node.silent_since_ns is None

    def swap(self, before: Allocation | None, after: Allocation | None) -> bool:
        """Replace one allocation with another. Returns whether the free room changed."""
        if after:
            self.allocations[after.id] = after
        elif before:
            del self.allocations[before.id]
        if (
            before
            and after
            and TERMS[before.stage][:2] == TERMS[after.stage][:2]
            and before.state_mib == after.state_mib
        ):
            return False
        if before:
            self._book(before, -1)
        if after:
            self._book(after, 1)
        return True

    def _book(self, allocation: Allocation, times: int) -> None:
        now, planned, _ = TERMS[allocation.stage]
        alike = now is planned and self.now == self.planned
        hardware = self.node.hardware
        self.now = book(self.now, hardware, allocation, now, times)
        self.planned = (
            self.now if alike else book(self.planned, hardware, allocation, planned, times)
        )
