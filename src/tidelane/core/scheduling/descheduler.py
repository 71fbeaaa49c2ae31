"""Steering work away from devices that fail, are overloaded, or are in foreign use."""

from collections.abc import Iterator

from tidelane.core.lifecycle.transitions import stop
from tidelane.core.placement.search import feasible_nodes, find_placements
from tidelane.core.scheduling.migration import move_job
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.model.records import Allocation
from tidelane.model.states import Stage
from tidelane.model.units import MINUTE, SECOND, WHOLE_GPU

LOOK_EVERY_NS = 5 * SECOND
SUSTAINED_NS = 5 * MINUTE
SATURATED_MILLI = 950
UNBOOKED_MILLI = 300
"""Use beyond what is booked that marks a device as busy with something else."""


class Strain:
    def __init__(self, _: ClusterState) -> None:
        self.looked_ns = 0
        self.node_changes = -1
        self.faulty: list[str] = []
        self.since_ns: dict[str, int] = {}
        self.paused_ns: dict[str, int] = {}


def deschedule(state: ClusterState) -> None:
    strain = state.strain
    if strain.node_changes != state.node_changes:
        strain.node_changes = state.node_changes
        if strain.faulty != list(state.faulty):
            strain.faulty, strain.looked_ns = list(state.faulty), state.now - LOOK_EVERY_NS
    if state.now < strain.looked_ns + LOOK_EVERY_NS or not (state.device_loads or strain.faulty):
        return
    since_ns, paused_ns = dict[str, int](), dict[str, int]()
    for name in dict.fromkeys((*strain.faulty, *state.device_loads)):
        if (info := state.node_infos.get(name)) is None:
            continue
        _mark_hot(state, info)
        for allocation, cause, urgent in list(_suffering(state, info, strain, paused_ns)):
            since_ns[allocation.id] = strain.since_ns.get(allocation.id, state.now)
            if urgent or state.now >= since_ns[allocation.id] + SUSTAINED_NS:
                _move_off(state, allocation, cause, urgent)
    strain.looked_ns, strain.since_ns, strain.paused_ns = state.now, since_ns, paused_ns


def _mark_hot(state: ClusterState, info: NodeInfo) -> None:
    loads = state.device_loads.get(info.node.id, ())
    hot = frozenset(
        index
        for index, (load, card) in enumerate(zip(loads, info.now.cards, strict=False))
        if load.busy_milli - (WHOLE_GPU - min(card[:2])) > UNBOOKED_MILLI
    )
    if hot != info.hot:
        info.hot = hot
        state.node_changed(info)


def _suffering(
    state: ClusterState, info: NodeInfo, strain: Strain, paused_ns: dict[str, int]
) -> Iterator[tuple[Allocation, str, bool]]:
    """Running allocations that would be better off elsewhere, why, and whether it cannot wait."""
    devices, loads = info.node.hardware.devices, state.device_loads.get(info.node.id, ())
    running = [a for a in info.allocations.values() if a.stage is Stage.RUNNING]
    crowded: set[int] = set()
    for allocation in running:
        if load := state.loads.get(allocation.id):
            paused_ns[allocation.id] = load.paused_ns
            stopped_ns = load.paused_ns - strain.paused_ns.get(allocation.id, load.paused_ns)
            if stopped_ns > 0.8 * (state.now - strain.looked_ns):
                yield allocation, "requests kept it paused", False
                continue
        for index in allocation.devices:
            busy = index < len(loads) and loads[index].busy_milli >= SATURATED_MILLI
            if devices[index].fault:
                yield allocation, f"its GPU {index} is failing: {devices[index].fault}", True
            elif info.now.cards[index].spare_mib < 0:
                yield allocation, f"a foreign process is using its GPU {index}", False
            elif busy and index in crowded and allocation.shape.milli < WHOLE_GPU:
                yield allocation, f"its GPU {index} is overloaded", False
            else:
                crowded.add(index)
                continue
            break


def _move_off(state: ClusterState, allocation: Allocation, cause: str, urgent: bool) -> None:
    workload = state.workloads[allocation.workload]
    if state.allocations[allocation.id].stage is not Stage.RUNNING:
        return
    if workload.is_service:
        if urgent and find_placements(state, workload, 1):
            stop(state, allocation, cause)
    elif state.migrations.may_move(workload):
        # Packing would seat it beside another neighbour, so there has to be a card with none.
        best = next(feasible_nodes(state, workload, ()), None)
        if urgent or (best and not best[1].shared and _is_quiet(state, best[0], best[1].card)):
            move_job(state, workload, f"moved because {cause}", state.migrations.kept_nodes())


def _is_quiet(state: ClusterState, info: NodeInfo, card: object) -> bool:
    loads = state.device_loads.get(info.node.id, ())
    alike = (load for load, each in zip(loads, info.free.cards, strict=False) if each == card)
    return all(load.busy_milli < SATURATED_MILLI for load in alike)
