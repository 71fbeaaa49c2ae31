"""One node's allocations and what they leave free."""

from functools import lru_cache

from tidelane.core.state.resources import Free, all_free, book, fits, min_free, overdraws, take
from tidelane.model.hardware import Matrix, Pairs
from tidelane.model.records import Allocation, Node
from tidelane.model.shape import Shape
from tidelane.model.specs.node_choice import CHECKPOINTS_LABEL, CPU_LABEL, GPUS_LABEL, satisfies
from tidelane.model.states import (
    EVERYTHING,
    IN_TRANSIT,
    NOTHING,
    STAGE_RESOURCES,
    Held,
    Stage,
    StageResources,
)
from tidelane.model.units import format_milli


class NodeInfo:
    """Keeps two accounts, since a release counts only once it has been observed.

    `now` is what is physically free. `planned` is what will be free when every order in force is
    carried out. Work may start in what both leave, and may be nominated for what `planned` leaves.
    """

    __slots__ = (
        "allocations", "borrowed", "closeness", "empty", "hot", "labels", "model", "node", "now",
        "open", "planned",
    )  # fmt: skip

    def __init__(self, node: Node) -> None:
        self.allocations: dict[str, Allocation] = {}
        self.hot: frozenset[int] = frozenset()
        """Devices that are measured to be busier than their bookings explain."""
        self.describe(node)

    def describe(self, node: Node) -> None:
        hardware = node.hardware
        self.node, self.open = node, not node.closed and not node.silent
        self.labels = {"node": node.id, "pool": node.pool, **dict(hardware.labels)}
        self.labels[GPUS_LABEL] = str(len(hardware.devices))
        self.labels[CPU_LABEL] = str(format_milli(hardware.cpu_milli))
        if not hardware.moves_no_data:
            self.labels[CHECKPOINTS_LABEL] = "true"
        self.borrowed = bool(node.pool) + node.rent_micro / 10**6
        """0 for a node of no pool, 1 for one that costs nothing to keep, more with its rent."""
        self.model = hardware.devices[0].model if hardware.devices else ""
        self.closeness = _closeness(hardware.links, tuple(d.numa for d in hardware.devices))
        self.now = self.planned = self.empty = all_free(hardware)
        for allocation in self.allocations.values():
            self._rebook(None, allocation)

    @property
    def free(self) -> Free:
        """For placement, to which nodes are alike until they can take no more small jobs."""
        free = self.now if self.now is self.planned else min_free(self.now, self.planned)
        if free.resources is self.empty.resources or free.resources[0][1] <= 0:
            return free
        return free._replace(resources=(self.empty.resources[0], *free.resources[1:]))

    def holds(self, shape: Shape) -> bool:
        return fits(min_free(self.now, self.planned), self.node.hardware, shape)

    def matches(self, selector: Pairs) -> bool:
        return all(satisfies(self.labels, label, value) for label, value in selector)

    def fits_on(self, shape: Shape, devices: tuple[int, ...], free: Free) -> bool:
        return not overdraws(free, take(free, self.node.hardware, shape, devices))

    def can_resume(self, member: Allocation, free: Free) -> bool:
        held = IN_TRANSIT if member.stage is Stage.OFFLOADED else EVERYTHING
        return self.can_change(member, STAGE_RESOURCES[member.stage].planned, held, free)

    def can_change(self, member: Allocation, was: Held, will: Held, free: Free) -> bool:
        hardware = self.node.hardware
        after = book(book(free, hardware, member, was, -1), hardware, member, will)
        return not overdraws(free, after)

    def swap(self, before: Allocation | None, after: Allocation | None) -> bool:
        """Replace one allocation with another. Returns whether the free resources changed."""
        if after:
            self.allocations[after.id] = after
        elif before:
            del self.allocations[before.id]
        return self._rebook(before, after)

    def _rebook(self, before: Allocation | None, after: Allocation | None) -> bool:
        was = STAGE_RESOURCES[before.stage] if before else _ABSENT
        will = STAGE_RESOURCES[after.stage] if after else _ABSENT
        now, planned = self.now, self.planned
        self.now = self._moved(now, before, was.now, after, will.now)
        if now is planned and was.now is was.planned and will.now is will.planned:
            self.planned = self.now
        else:
            self.planned = self._moved(planned, before, was.planned, after, will.planned)
            if self.planned == self.now:
                self.planned = self.now
        return self.now is not now or self.planned is not planned

    def _moved(
        self, free: Free, before: Allocation | None, was: Held, after: Allocation | None, will: Held
    ) -> Free:
        if (
            before
            and after
            and was is will
            and before.pinned_mib == after.pinned_mib
            and not (was.offload_memory and before.state_mib != after.state_mib)
        ):
            return free
        if before:
            free = book(free, self.node.hardware, before, was, -1)
        return book(free, self.node.hardware, after, will) if after else free


_ABSENT = StageResources(NOTHING, NOTHING, None)


@lru_cache(maxsize=256)
def _closeness(links: Matrix, numa: tuple[int, ...]) -> Matrix:
    """For each pair of devices, their link and then their NUMA node; empty if all are alike."""
    matrix = tuple(
        tuple(2 * (links[a][b] if links else 0) + (numa[a] == numa[b]) for b in range(len(numa)))
        for a in range(len(numa))
    )
    values = {value for a, row in enumerate(matrix) for value in row[:a]}
    return matrix if len(values) > 1 else ()
