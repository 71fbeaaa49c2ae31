"""Every allocation as a row of numbers, to find the few nodes that are worth an exact plan."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tidelane.core.preemption.cost import COLD_START_NS, TYPICAL_OFFLOAD_NS
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Priority, priority_of
from tidelane.core.state.queues import gpus_of
from tidelane.core.state.resources import accepts
from tidelane.model.hardware import Pairs
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.shape import Shape, Sharing
from tidelane.model.states import STAGE_RESOURCES
from tidelane.model.units import NEVER, WHOLE_GPU

MAX_BACKLOG = 128
FEW = 24
_NODE, _CLASS, _MILLI, _GANG_MILLI, _SAVED_NS = range(5)
_Integers = NDArray[np.intp]


class VictimClass(NamedTuple):
    """Allocations that are alike in who may preempt them, and roughly in what that costs."""

    priority: Priority
    queue: str
    sharing: Sharing
    preemptible: bool
    offloads: bool
    elastic: bool
    has_gpus: bool
    gang_milli: int
    """Rounded down to a power of two."""


Considers = Callable[[VictimClass], bool]


class VictimIndex:
    """Kept up lazily: most allocations come and go between two preemptions, and cost nothing."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._start_over()
        state.watch(Node, self._node_changed)
        state.watch(Allocation, self._allocation_changed)
        state.watch(Workload, self._workload_changed)

    def cheapest(self, considers: Considers) -> Iterator[Allocation]:
        """From the lowest priority up, and within one by the work that each GPU would lose."""
        for rows in self._rows_by_priority(considers):
            for place in _ascending(self._loss_ns(rows)):
                yield self._state.allocations[self._ids[rows[place]]]

    def emptiest(self, shape: Shape, selector: Pairs) -> Iterator[NodeInfo]:
        """For work without GPUs, the nodes that have none come first."""
        capacity = self._capacity(shape, selector)
        used = self._by_node(slice(None)) + (-capacity if shape.gpus else capacity)
        return self._nodes(np.flatnonzero(capacity >= 0), used)

    def prospects(self, shape: Shape, selector: Pairs, considers: Considers) -> Iterator[NodeInfo]:
        """Every node that preempting these classes might open to the shape, likely cheapest first.

        It counts only GPU time, so memory and cores may still rule a node out.
        """
        if not any(map(considers, self._present())):
            return
        capacity, needed = self._capacity(shape, selector), shape.gpus * max(shape.milli, 1)
        deficit = np.maximum(needed - capacity + self._by_node(slice(None)), 0)
        unseen, size = capacity >= 0, len(capacity)
        freed, everyone, cheapest = np.zeros(size), np.zeros(size), np.full(size, np.inf)
        for rows in self._rows_by_priority(considers):
            nodes, gangs = self._table[_NODE][rows], self._table[_GANG_MILLI][rows]
            loss_ns = self._loss_ns(rows)
            freed += self._by_node(rows)
            everyone += np.bincount(nodes, loss_ns * gangs, size)
            np.minimum.at(cheapest, nodes, loss_ns * np.maximum(gangs, deficit[nodes]))
            opens = unseen & (cheapest < np.inf) & (freed >= deficit)
            unseen &= ~opens
            # Near the cheapest victim's cost when little is missing, and everyone's when much.
            cost = cheapest + (deficit / np.maximum(freed, 1)) ** 2 * everyone
            yield from self._nodes(np.flatnonzero(opens), cost)
        # A job and a replica can be on one card, so the other kind may not have to leave.
        beside = {Sharing.YIELDS: Sharing.BURSTS, Sharing.BURSTS: Sharing.YIELDS}.get(shape.sharing)
        for rows in self._rows_by_priority(lambda c: c.sharing is beside and not considers(c)):
            freed += self._by_node(rows)
        opens = unseen & (cheapest < np.inf) & (freed >= deficit)
        yield from self._nodes(np.flatnonzero(opens), cheapest)

    def _present(self) -> list[VictimClass]:
        self._catch_up()
        return [alike for alike, number in self._classes.items() if number and self._sizes[number]]

    def _rows_by_priority(self, considers: Considers) -> Iterator[_Integers]:
        wanted = list(filter(considers, self._present()))
        for priority in sorted({alike.priority for alike in wanted}):
            chosen = np.zeros(len(self._classes), bool)
            chosen[[self._classes[alike] for alike in wanted if alike.priority == priority]] = True
            yield np.flatnonzero(chosen.take(self._table[_CLASS]))

    def _loss_ns(self, rows: _Integers) -> NDArray[np.float64]:
        evicted_ns = self._state.now + COLD_START_NS - self._table[_SAVED_NS][rows]
        return np.asarray(np.maximum(evicted_ns, TYPICAL_OFFLOAD_NS, dtype=float))

    def _by_node(self, rows: _Integers | slice) -> NDArray[np.float64]:
        milli = np.bincount(self._table[_NODE][rows], self._table[_MILLI][rows], len(self._names))
        return milli.astype(float, copy=False)

    def _nodes(self, places: _Integers, cost: NDArray[np.float64]) -> Iterator[NodeInfo]:
        return (self._state.node_infos[self._names[places[n]]] for n in _ascending(cost[places]))

    def _capacity(self, shape: Shape, selector: Pairs) -> _Integers:
        """Milli-GPUs of each node, or -1 where the shape could never run."""
        self._catch_up()
        if (key := (selector, shape.models, shape.gpus)) not in self._capacities:
            suited = (sum(accepts(shape.models, m) for m in kind if m) for kind in self._kinds)
            totals = [len(kind) * WHOLE_GPU for kind in self._kinds]
            by_kind = np.where(np.fromiter(suited, int) >= shape.gpus, totals, -1)
            by_kind[0] = -1
            capacity = self._capacities[key] = by_kind[list(self._kind_of.values())]
            for place in np.flatnonzero(capacity >= 0) if selector else ():
                if not self._state.node_infos[self._names[place]].matches(selector):
                    capacity[place] = -1
        return self._capacities[key]

    def _start_over(self) -> None:
        self._table: NDArray[np.int64] = np.zeros((5, 16), np.int64)
        self._ids, self._spare_rows = [""] * 16, list(reversed(range(16)))
        self._row_of: dict[str, int] = {}
        self._classes, self._sizes = {_UNUSED: 0}, Counter[int]()
        self._names, self._place_of, self._kind_of = [""], {"": 0}, {"": 0}
        self._kinds: dict[tuple[str, ...], int] = {("closed",): 0}
        """Each is a node's working GPU models."""
        self._capacities: dict[tuple[Pairs, tuple[str, ...], int], _Integers] = {}
        self._changed = dict.fromkeys(self._state.allocations)
        for node in self._state.nodes.values():
            self._node_changed(None, node)

    def _catch_up(self) -> None:
        state = self._state
        known = len(self._classes) + len(self._names) + 16 * len(self._capacities)
        if known > 2 * (len(state.nodes) + len(state.allocations)) + 4096:
            self._start_over()  # Most of what it remembers is gone.
        for id_ in self._changed:
            allocation, row = state.allocations.get(id_), self._row_for(id_)
            self._sizes[self._table.item(_CLASS, row)] -= 1
            if allocation and STAGE_RESOURCES[allocation.stage].planned.host:
                self._table[:, row] = numbers = self._numbers_of(allocation)
                self._sizes[numbers[_CLASS]] += 1
            else:
                self._table[:, row] = 0
                self._spare_rows.append(self._row_of.pop(id_))
        self._changed.clear()

    def _row_for(self, id_: str) -> int:
        if id_ not in self._row_of:
            if not self._spare_rows:
                size, more = len(self._ids), len(self._ids) // 4
                self._table = np.pad(self._table, ((0, 0), (0, more)))
                self._ids += [""] * more
                self._spare_rows = list(reversed(range(size, size + more)))
            self._ids[self._row_of.setdefault(id_, self._spare_rows.pop())] = id_
        return self._row_of[id_]

    def _numbers_of(self, allocation: Allocation) -> tuple[int, ...]:
        workload = self._state.workloads[allocation.workload]
        spec, milli = workload.spec, gpus_of(self._state, allocation)[1]
        if allocation.shape.colocated:
            device = self._state.nodes[allocation.node].hardware.devices[allocation.devices[0]]
            milli = allocation.shape.exclusive_milli(device.memory_mib)
        span = workload.service.replicas if workload.is_service else spec.nodes
        alike = VictimClass(
            priority_of(workload),
            spec.queue,
            allocation.shape.sharing,
            spec.preemption != "never",
            allocation.can_offload and spec.preemption == "suspend",
            span.min < span.max,
            bool(allocation.devices),
            WHOLE_GPU << max(milli * allocation.size // WHOLE_GPU, 1).bit_length() - 1,
        )
        number = self._classes.setdefault(alike, len(self._classes))
        milli *= STAGE_RESOURCES[allocation.stage].planned.compute
        saved_ns = NEVER if alike.offloads else allocation.saved_ns + allocation.suspended_ns
        return self._place_of[allocation.node], number, milli, alike.gang_milli, saved_ns

    def _node_changed(self, before: Node | None, after: Node | None) -> None:
        node = after or before
        assert node
        if self._place_of.setdefault(node.id, len(self._names)) == len(self._names):
            self._names.append(node.id)
        models = tuple(device.model if device.usable else "" for device in node.hardware.devices)
        is_open = after and self._state.node_infos[node.id].open
        self._kind_of[node.id] = self._kinds.setdefault(models, len(self._kinds)) if is_open else 0
        self._capacities.clear()

    def _allocation_changed(self, before: Allocation | None, after: Allocation | None) -> None:
        record = after or before
        assert record
        self._changed[record.id] = None
        if not after and record.id not in self._row_of:
            del self._changed[record.id]
        elif len(self._changed) > MAX_BACKLOG and self._row_of:
            self._catch_up()  # Or the next preemption would pay for all of it at once.

    def _workload_changed(self, before: Workload | None, after: Workload | None) -> None:
        if before and after and before.spec is not after.spec:
            self._changed.update((member.id, None) for member in self._state.members(after.id))


_UNUSED = VictimClass(Priority(False, 0), "", Sharing.SOLE, False, False, False, False, 0)


def _ascending(values: NDArray[np.float64]) -> Iterator[int]:
    """Their indexes. The first few are nearly always enough, so the rest are sorted when asked."""
    limit = np.partition(values, FEW)[FEW] if len(values) > FEW else np.inf
    is_early = values <= limit
    for part in (np.flatnonzero(is_early), np.flatnonzero(~is_early)):
        yield from part[np.argsort(values[part], kind="stable")]
