"""One pass over the nodes: each GPU's activity, and how its time was spent since the last pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from tidelane.core.queries import Activity, ClusterState, NodeInfo, gpu_statuses
from tidelane.model.overview import GpuUse
from tidelane.model.records import Allocation
from tidelane.model.reports import Load
from tidelane.model.states import STAGE_RESOURCES, ClosedBy, Stage
from tidelane.model.units import SECOND, WHOLE_GPU
from tidelane.server.node_status import node_status

LETTERS = {activity: activity[0] for activity in Activity} | {Activity.SHARED: "b"}


@dataclass(slots=True)
class Sums:
    """The GPUs of one model in one pool."""

    serving: float = 0
    training: float = 0
    held: float = 0
    idle: float = 0
    down: float = 0
    busy: float = 0
    """As the driver measures it or, without one, as the time that processes run."""
    hourly_cost: float = 0
    replicas: float = 0
    """Held by ready replicas, whether or not a job has the time between their requests."""


@dataclass(slots=True)
class Host:
    capacity: float = 0
    booked: float = 0
    used: float = 0


class MapNode(Struct, array_like=True, gc=False):
    name: str
    site: str
    rack: str
    pool: str
    model: str
    state: str
    gpus: str
    """The activity of each, as one of `LETTERS`."""
    closed_by: str
    reason: str


class NodeUse(NamedTuple):
    """The lists have a share of each GPU."""

    replicas: list[float]
    jobs: list[float]
    serving: list[float]
    training: list[float]
    idle: float

    def booked(self, index: int) -> float:
        return min(max(self.replicas[index], self.jobs[index]), 1)

    def trained(self, index: int) -> float:
        return max(min(self.training[index], 1 - self.serving[index]), 0)


@dataclass
class GpuSample:
    gpus: dict[tuple[str, str], Sums] = field(default_factory=lambda: defaultdict(Sums))
    """By pool and model."""
    nodes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By pool and state."""
    cpu_milli: Host = field(default_factory=Host)
    memory_mib: Host = field(default_factory=Host)
    map: list[MapNode] = field(default_factory=list)
    by_node: dict[str, NodeUse] = field(default_factory=dict)
    """Those that respond."""
    emulated: bool = False

    @property
    def use(self) -> GpuUse:
        uses = GpuUse.__dataclass_fields__
        return GpuUse(*(sum(getattr(sums, use) for sums in self.gpus.values()) for use in uses))


class _Pace(NamedTuple):
    beat_ns: int
    load: Load
    working: float
    """The share of the time between two heartbeats in which it served or ran."""


PriceOf = Callable[[str], int]
"""What a node costs, in millionths of the currency per GPU-hour."""
OnPauses = Callable[[Allocation, int, float], None]
"""Told how often a job was paused by its node, and how many seconds the stops took in all."""


class GpuSampler:
    def __init__(self, beats_ns: Mapping[str, int], price_of: PriceOf, on_pauses: OnPauses) -> None:
        self._beats_ns, self._price_of, self._on_pauses = beats_ns, price_of, on_pauses
        self._paces: dict[str, _Pace] = {}
        self._earlier: dict[str, _Pace] = {}
        self._since_ns = 0

    def walk(self, state: ClusterState, sample: GpuSample) -> Iterator[None]:
        """Yields wherever it may be interrupted."""
        self._since_ns = self._since_ns or state.now
        self._earlier, self._paces = self._paces, {}
        for name in list(state.node_infos):
            if (
                info := state.node_infos.get(name)
            ) and info.node.closed_by is not ClosedBy.NOT_BORROWED:
                self._visit(state, info, sample)
                yield

    def working(self, allocation: Allocation) -> float:
        """The share of the time in which it served or ran, as the last pass measured it."""
        return pace.working if (pace := self._paces.get(allocation.id)) else 0

    def _visit(self, state: ClusterState, info: NodeInfo, sample: GpuSample) -> None:
        node, hardware = info.node, info.node.hardware
        count = len(hardware.devices)
        replicas, ready, jobs, serving, training = ([0.0] * count for _ in range(5))
        for allocation in info.allocations.values():
            if load := state.loads.get(allocation.id):
                sample.cpu_milli.used += load.cpu_milli
                sample.memory_mib.used += load.memory_mib
            is_replica = state.workloads[allocation.workload].is_service
            working = self._working(allocation, load, is_replica)
            if allocation.devices and STAGE_RESOURCES[allocation.stage].now.compute:
                card_mib = hardware.devices[allocation.devices[0]].memory_mib
                share = allocation.shape.share_of(card_mib)[0] / WHOLE_GPU
                booked, used = (replicas, serving) if is_replica else (jobs, training)
                for index in allocation.devices:
                    booked[index] += share
                    used[index] += share * working
                    if is_replica and allocation.stage is Stage.RUNNING:
                        ready[index] += share

        activities = [status.activity for status in gpu_statuses(state, info)]
        price = self._price_of(node.id) / 10**6
        measured, idle = state.device_loads.get(node.id, ()), 0.0
        for index, (device, activity) in enumerate(zip(hardware.devices, activities, strict=True)):
            if activity is Activity.WITHHELD:
                continue
            sums = sample.gpus[node.pool, device.model]
            sums.hourly_cost += price
            if activity is Activity.DOWN:
                sums.down += 1
                continue
            booked_share = min(max(replicas[index], jobs[index]), 1)
            served = min(serving[index], 1)
            trained = min(training[index], 1 - served)
            sums.serving += served
            sums.training += trained
            sums.held += max(booked_share - served - trained, 0)
            sums.idle += (free := 1 - max(booked_share, served + trained))
            idle += free
            sums.busy += (
                measured[index].busy_milli / 1000 if index < len(measured) else served + trained
            )
            sums.replicas += min(ready[index], 1)

        if not node.silent:
            sample.by_node[node.id] = NodeUse(replicas, jobs, serving, training, idle)
        sample.cpu_milli.capacity += hardware.cpu_milli
        sample.cpu_milli.booked += hardware.cpu_milli - info.now.cpu_milli
        sample.memory_mib.capacity += hardware.memory_mib
        sample.memory_mib.booked += hardware.memory_mib - info.now.memory_mib
        sample.emulated |= hardware.emulated
        condition, reason = node_status(node)
        sample.nodes[node.pool, condition] += 1
        site, rack = info.labels.get("site", ""), info.labels.get("rack", "")
        model = hardware.devices[0].model if count else ""
        letters = "".join(map(LETTERS.__getitem__, activities))
        place = node.id, site, rack, node.pool, model
        sample.map.append(MapNode(*place, condition, letters, node.closed_by, reason))

    def _working(self, allocation: Allocation, load: Load | None, is_replica: bool) -> float:
        running = allocation.stage is Stage.RUNNING
        unmeasured = 0.0 if is_replica else 1.0
        if load is None:
            return running * unmeasured
        beat_ns, last = self._beats_ns.get(allocation.node, 0), self._earlier.get(allocation.id)
        if last is None and allocation.started_ns >= self._since_ns:
            last = _Pace(allocation.started_ns, Load(allocation.id), unmeasured)
        if last is None:
            pace = _Pace(beat_ns, load, unmeasured)
        elif beat_ns <= last.beat_ns:
            pace = last
        else:
            # Counters start again with their agent, so a fall counts as nothing.
            if (pauses := load.pauses - last.load.pauses) > 0:
                stopping_ns = max(load.stopping_ns - last.load.stopping_ns, 0)
                self._on_pauses(allocation, pauses, stopping_ns / SECOND)
            between_ns = beat_ns - last.beat_ns
            if not is_replica:
                share = 1 - (load.paused_ns - last.load.paused_ns) / between_ns
            elif load.busy_ns:
                share = (load.busy_ns - last.load.busy_ns) / between_ns
            else:  # Its requests may come by a route of its own.
                share = (load.gpu_milli or 0) / 1000
            pace = _Pace(beat_ns, load, min(max(share, 0), 1))
        self._paces[allocation.id] = pace
        return running * pace.working
