"""Moving work off GPUs that fail, are overloaded, or are in use by a foreign process."""

from collections.abc import Iterator
from typing import NamedTuple

from tidelane.core.lifecycle.transitions import evict
from tidelane.core.placement.search import Placer
from tidelane.core.scheduling.migration import Migrations
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.model.records import Allocation, Workload
from tidelane.model.reports import Load
from tidelane.model.states import Stage
from tidelane.model.units import MINUTE, SECOND, WHOLE_GPU

LOOK_EVERY_NS = 5 * SECOND
SUSTAINED_NS = 5 * MINUTE
SATURATED_MILLI = 950


class Trouble(NamedTuple):
    allocation: Allocation
    cause: str
    urgent: bool = False


class _Pauses(NamedTuple):
    load: Load
    seen_ns: int
    is_starved: bool


class Descheduler:
    def __init__(self, state: ClusterState, placer: Placer, migrations: Migrations) -> None:
        self._state, self._placer, self._migrations = state, placer, migrations
        self._looked_ns = 0
        self._faulty: dict[str, None] = {}
        self._troubled_since_ns: dict[str, int] = {}
        self._pauses: dict[str, _Pauses] = {}

    def run(self) -> None:
        state = self._state
        if self._faulty != state.faulty:
            self._faulty, self._looked_ns = dict(state.faulty), state.now - LOOK_EVERY_NS
        if state.now < self._looked_ns + LOOK_EVERY_NS or not (state.device_loads or state.faulty):
            return
        self._pauses = {id_: self._pauses_by(id_, load) for id_, load in state.loads.items()}
        since_ns = dict[str, int]()
        for name in dict.fromkeys((*state.faulty, *state.device_loads)):
            if info := state.node_infos.get(name):
                for trouble in list(self._troubles(info)):
                    id_ = trouble.allocation.id
                    since_ns[id_] = self._troubled_since_ns.get(id_, state.now)
                    if trouble.urgent or state.now >= since_ns[id_] + SUSTAINED_NS:
                        self._move(trouble)
        self._looked_ns, self._troubled_since_ns = state.now, since_ns

    def _pauses_by(self, allocation: str, load: Load) -> _Pauses:
        """Until the next report, the last one stands."""
        now_ns = self._state.now
        if (last := self._pauses.get(allocation)) is None:
            return _Pauses(load, now_ns, False)
        if load is last.load:
            return last
        is_starved = load.paused_ns - last.load.paused_ns > 0.8 * (now_ns - last.seen_ns)
        return _Pauses(load, now_ns, is_starved)

    def _troubles(self, info: NodeInfo) -> Iterator[Trouble]:
        state, devices, shared = self._state, info.node.hardware.devices, set[int]()
        loads = state.device_loads.get(info.node.id, ())
        for allocation in [a for a in info.allocations.values() if a.stage is Stage.RUNNING]:
            if (pauses := self._pauses.get(allocation.id)) and pauses.is_starved:
                yield Trouble(allocation, "requests kept it paused")
                continue
            for index in allocation.devices:
                busy = index < len(loads) and loads[index].busy_milli >= SATURATED_MILLI
                if fault := devices[index].fault:
                    yield Trouble(allocation, f"its GPU {index} is failing: {fault}", urgent=True)
                elif info.now.cards[index].spare_mib < 0:
                    yield Trouble(allocation, f"a foreign process is using its GPU {index}")
                elif busy and index in shared and allocation.shape.milli < WHOLE_GPU:
                    yield Trouble(allocation, f"its GPU {index} is overloaded")
                else:
                    shared.add(index)
                    continue
                break

    def _move(self, trouble: Trouble) -> None:
        state, (allocation, cause, urgent) = self._state, trouble
        workload = state.workloads[allocation.workload]
        if state.allocations[allocation.id].stage is not Stage.RUNNING:
            return
        if workload.is_service:
            if urgent and self._placer.has_room(workload):
                evict(state, allocation, cause)
        elif urgent or self._has_a_quiet_gpu(workload):
            self._migrations.move(workload, f"moved because {cause}")

    def _has_a_quiet_gpu(self, job: Workload) -> bool:
        """Packing would put it beside another neighbour, so there has to be a card with none."""
        for info, score in self._placer.candidates(job):
            loads = self._state.device_loads.get(info.node.id, ())
            cards = zip(loads, info.free.cards, strict=False)
            alike = (load for load, card in cards if card == score.card)
            return not score.shared and all(load.busy_milli < SATURATED_MILLI for load in alike)
        return False
