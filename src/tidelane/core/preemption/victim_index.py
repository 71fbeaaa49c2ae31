"""Who holds how much of each node, as arrays, to find the few nodes worth an exact plan."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Priority, priority_of
from tidelane.core.state.queues import gpus_of
from tidelane.core.state.resources import accepts
from tidelane.model.hardware import Pairs
from tidelane.model.records import Allocation, Record, Workload
from tidelane.model.shape import Shape, Sharing
from tidelane.model.states import STAGE_RESOURCES
from tidelane.model.units import SECOND, WHOLE_GPU

_COUNT_BITS = 20
"""One integer holds a party's milli-GPUs on a node and, in these low bits, its allocations."""
_COUNT = (1 << _COUNT_BITS) - 1
_COLD_START_S, _OFFLOAD_S = 60, 2
_FEW = 8
_BACKLOG = 256

Integers = NDArray[np.int64]


class VictimClass(NamedTuple):
    """Allocations that are alike in who may displace them, and roughly in what that costs."""

    rank: Priority
    queue: str
    sharing: Sharing
    preemptible: bool
    offloads: bool
    elastic: bool
    width_milli: int
    """The GPUs of a whole gang, rounded down to a power of two."""


class Holding:
    __slots__ = ("count", "held", "saved_s")

    def __init__(self, nodes: int) -> None:
        self.count = 0
        self.held: Integers = np.zeros(nodes, np.int64)
        self.saved_s: Integers = np.zeros(nodes, np.int64)


class VictimIndex:
    """Kept up lazily: most allocations come and go between two preemptions, and cost nothing."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._parties: dict[VictimClass, Holding] = {}
        self._changed: dict[str, None] = dict.fromkeys(state.allocations)
        self._booked: dict[str, tuple[VictimClass, int, int, int]] = {}
        self._names: list[str] = []
        self._places: dict[str, int] = {}
        self._total: Integers = np.zeros(0, np.int64)
        self._capacities: dict[tuple[Pairs, tuple[str, ...], int], Integers] = {}
        self._node_changes = -1
        state.watchers.append(self._watch)

    def parties(self) -> dict[VictimClass, Holding]:
        state = self._state
        if self._node_changes != state.node_changes:
            self._number_nodes()
        for id_ in self._changed:
            allocation = state.allocations.get(id_)
            old, new = self._booked.pop(id_, None), allocation and self._booking(allocation)
            if new:
                self._booked[id_] = new
            if new != old:
                if new:
                    self._book(*new, 1)
                if old:
                    self._book(*old, -1)
        self._changed.clear()
        return self._parties

    def rooms_of(self, yields: Callable[[VictimClass], bool]) -> Iterator[NodeInfo]:
        """Nodes that these parties are on, from the lowest rank and the newest checkpoints up."""
        chosen = sorted(party for party in self.parties() if yields(party))
        for holding in [self._parties[party] for party in chosen]:
            places = np.flatnonzero(holding.held)
            saved_s = holding.saved_s[places] // (holding.held[places] & _COUNT)
            yield from self._rooms(places[np.argsort(-saved_s, kind="stable")])

    def emptiest(self, shape: Shape, selector: Pairs) -> Iterator[NodeInfo]:
        self.parties()
        capacity = self._capacity(shape, selector)
        places = np.flatnonzero(capacity >= 0)
        lacking = (self._total[places] >> _COUNT_BITS) - capacity[places]
        return self._rooms(places[np.argsort(lacking, kind="stable")])

    def prospects(
        self, shape: Shape, selector: Pairs, yields: Callable[[VictimClass], bool]
    ) -> Iterator[NodeInfo]:
        """Every node that displacing these parties might open to the shape, likely cheapest first.

        It counts only GPU time, so memory and cores may still rule a node out.
        """
        parties = self.parties()
        chosen = sorted(((p, h) for p, h in parties.items() if yields(p)), key=lambda each: each[0])
        if not chosen:
            return
        capacity, needed = self._capacity(shape, selector), shape.gpus * max(shape.milli, 1)
        deficit = np.maximum(needed - capacity + (self._total >> _COUNT_BITS), 0)
        unseen, yielding, taken = capacity >= 0, np.zeros_like(self._total), 0
        for _, same_rank in groupby(chosen, key=lambda each: each[0].rank):
            for _, holding in same_rank:
                yielding += holding.held
                taken += 1
            places = np.flatnonzero(unseen & (yielding > 0) & (yielding >> _COUNT_BITS >= deficit))
            unseen[places] = False
            if len(places) > _FEW:
                cost = self._estimate(chosen[:taken], places, deficit[places], yielding[places])
                places = places[np.argsort(cost, kind="stable")]
            yield from self._rooms(places)
        if shape.sharing is not Sharing.SOLE:
            # A job and a replica can be on one card, so the other kind may not have to leave.
            beside = {Sharing.YIELDS, Sharing.BURSTS} - {shape.sharing}
            spared = sum(
                h.held for p, h in parties.items() if p.sharing in beside and not yields(p)
            )
            enough = (yielding + spared) >> _COUNT_BITS >= deficit
            yield from self._rooms(np.flatnonzero(unseen & (yielding > 0) & enough))

    def _estimate(
        self,
        chosen: list[tuple[VictimClass, Holding]],
        places: NDArray[np.intp],
        deficit: Integers,
        yielding: Integers,
    ) -> NDArray[np.float64]:
        """Near the cheapest party's cost when little is missing, and near everyone's when much."""
        held = np.array([holding.held[places] for _, holding in chosen])
        saved_s = np.array([holding.saved_s[places] for _, holding in chosen])
        widths = np.array([[party.width_milli] for party, _ in chosen])
        offloads = np.array([[party.offloads] for party, _ in chosen])
        counts = held & _COUNT
        unsaved_s = self._state.now // SECOND - saved_s / np.maximum(counts, 1)
        loses_s = np.where(offloads, _OFFLOAD_S, unsaved_s + _COLD_START_S)
        cheapest = np.where(counts, loses_s * np.maximum(widths, deficit), np.inf).min(axis=0)
        everyone = (loses_s * widths * counts).sum(axis=0)
        part = deficit / np.maximum(yielding >> _COUNT_BITS, 1)
        return np.asarray(cheapest + part * part * everyone)

    def _rooms(self, places: NDArray[np.intp]) -> Iterator[NodeInfo]:
        return (self._state.node_infos[self._names[place]] for place in places)

    def _capacity(self, shape: Shape, selector: Pairs) -> Integers:
        """Milli-GPUs of each node, or -1 where the shape could never run."""

        def of(info: NodeInfo | None) -> int:
            if not (info and info.open and info.matches(selector)):
                return -1
            devices = info.node.hardware.devices
            suited = sum(not d.fault and accepts(shape.models, d.model) for d in devices)
            return len(devices) * WHOLE_GPU if suited >= shape.gpus else -1

        key = selector, shape.models, shape.gpus
        if key not in self._capacities:
            if len(self._capacities) > 256:
                self._capacities.clear()
            self._capacities[key] = capacity = np.full(len(self._total), -1)
            capacity[: len(self._names)] = [of(self._state.node_infos.get(n)) for n in self._names]
        return self._capacities[key]

    def _number_nodes(self) -> None:
        infos = self._state.node_infos
        self._node_changes = self._state.node_changes
        self._capacities.clear()
        if len(self._places.keys() | infos.keys()) > len(self._total):
            self._total = np.zeros(len(infos) + len(infos) // 8 + 8, np.int64)
            self._names, self._places, self._parties, self._booked = [], {}, {}, {}
            self._changed = dict.fromkeys(self._state.allocations)
        for name in infos:
            if name not in self._places:
                self._places[name] = len(self._names)
                self._names.append(name)

    def _watch(self, before: Record | None, after: Record | None) -> None:
        record = after or before
        if type(record) is Allocation:
            if after or record.id in self._booked:
                self._changed[record.id] = None
                if len(self._changed) > _BACKLOG and self._booked:
                    self.parties()  # Or the next preemption would pay for all of it at once.
            else:
                self._changed.pop(record.id, None)
        elif type(record) is Workload and record.spec.type == "service":
            self._changed.update((a.id, None) for a in self._state.members(record.id))

    def _booking(self, allocation: Allocation) -> tuple[VictimClass, int, int, int] | None:
        planned = STAGE_RESOURCES[allocation.stage].planned
        if not planned.host:
            return None
        workload = self._state.workloads[allocation.workload]
        spec, milli = workload.spec, gpus_of(self._state, allocation)[1]
        party = VictimClass(
            priority_of(workload),
            spec.queue,
            allocation.shape.sharing,
            spec.preemption != "never",
            allocation.can_offload and spec.preemption == "suspend",
            workload.id in self._state.elastic,
            WHOLE_GPU << max(milli * allocation.size // WHOLE_GPU, 1).bit_length() - 1,
        )
        held = (milli * planned.compute << _COUNT_BITS) + 1
        return party, self._places[allocation.node], held, allocation.saved_ns // SECOND

    def _book(self, party: VictimClass, place: int, held: int, saved_s: int, times: int) -> None:
        if (holding := self._parties.get(party)) is None:
            holding = self._parties[party] = Holding(len(self._total))
        holding.count += times
        holding.held[place] += held * times
        holding.saved_s[place] += saved_s * times
        self._total[place] += held * times
        if not holding.count:
            del self._parties[party]
