"""Seats for a gang or a replica in room that is free."""

from collections.abc import Container, Iterable, Iterator
from itertools import islice

from tidelane.core.lifecycle.transitions import Placement
from tidelane.core.placement.devices import placement_on
from tidelane.core.placement.domains import levels_for, tightest
from tidelane.core.placement.scoring import Score, shares_with
from tidelane.core.quota.limits import Headroom, headroom_for
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import usable_devices
from tidelane.model.hardware import Pairs
from tidelane.model.records import Workload
from tidelane.model.shape import Shape, Sharing

NODES_COMPARED = 256
"""How many nodes with room a gang looks at to find a tight domain."""
NEIGHBOURS_COMPARED = 16

Found = tuple[NodeInfo, Score, str]
"""A node with room, its price and its GPU model."""


def selector_of(state: ClusterState, workload: Workload) -> Pairs:
    """The labels that its next nodes must have."""
    selector = workload.shape.selector
    if workload.start_on and not workload.attempt and not state.is_placed(workload.id):
        if workload.is_service or workload.job.nodes.min == 1:
            return (*selector, ("node", workload.start_on))
    elif not workload.is_service and (label := workload.job.within):
        for member in state.members(workload.id)[:1]:
            return (*selector, (label, state.node_infos[member.node].labels.get(label, "")))
    return selector


def needed_until_ns(state: ClusterState, workload: Workload) -> int:
    return state.now + (0 if workload.is_service else workload.job.max_duration or 0)


def suits(state: ClusterState, info: NodeInfo, workload: Workload) -> bool:
    """Whether the workload may run on the node at all, whatever is free there."""
    if not info.open or needed_until_ns(state, workload) >= info.node.expires_ns:
        return False
    return info.matches(selector_of(state, workload))


def feasible_nodes(
    state: ClusterState,
    workload: Workload,
    excluded: Container[str],
    headroom: Headroom | None = None,
) -> Iterator[Found]:
    """Nodes on which one member could start now, best first."""
    until_ns = needed_until_ns(state, workload)
    for alike, score in state.node_indexes[selector_of(state, workload)].scores(workload.shape):
        kind = alike.kind
        if until_ns < kind.expires_ns and (not headroom or headroom.has(kind.model, score.milli)):
            for name, info in alike.infos.items():
                if name not in excluded:
                    yield info, score, kind.model


def find_placements(
    state: ClusterState,
    workload: Workload,
    least: int,
    excluded: Container[str] = (),
    most: int = 0,
    planned_quota: bool = False,
) -> list[Placement]:
    """From `least` to `most` seats on distinct nodes and within quota, or else none."""
    headroom = headroom_for(state, workload, planned_quota)
    shape, most = workload.shape, max(least, most)
    infos = feasible_nodes(state, workload, excluded, headroom)
    if workload.is_service or workload.job.nodes.max == 1:
        return _one_seat(state, workload, infos)
    found = _in_one_domain(state, workload, infos, least, most)
    placements = []
    for info, score, model in found:
        if not headroom or headroom.take(model, score.milli):
            placements.append(placement_on(info, info.free, shape, score.card))
            if len(placements) == most:
                break
    return placements if len(placements) >= least else []


def _one_seat(state: ClusterState, workload: Workload, infos: Iterator[Found]) -> list[Placement]:
    shape = workload.shape
    for info, score, _ in infos:
        if workload.is_service and score.shared and shape.gpus == 1:
            others = (other for other, _, _ in islice(infos, NEIGHBOURS_COMPARED))
            return [_beside_the_smallest_job([info, *others], shape)]
        if not workload.is_service and (label := workload.job.within) and label not in info.labels:
            continue
        if shape.gpu_memory_mib and shape.gpus == 1 and _every_card_is_wanted(state):
            # Few jobs fit beside a replica, so one that does leaves the idle cards to the others.
            nearby = (info, *(other for other, _, _ in islice(infos, NODES_COMPARED)))
            return [
                _beside_a_replica(nearby, shape) or placement_on(info, info.free, shape, score.card)
            ]
        return [placement_on(info, info.free, shape, score.card)]
    return []


def _every_card_is_wanted(state: ClusterState) -> bool:
    lines = state.pending.lines.items() if state.services else ()
    wanted = sum(r.shape.gpus * r.shape.milli * r.nodes.min * len(line) for r, line in lines)
    return wanted >= state.node_indexes[()].free_milli > 0


def _beside_a_replica(infos: Iterable[NodeInfo], shape: Shape) -> Placement | None:
    for info in infos if shape.sharing is Sharing.YIELDS else ():
        for index in usable_devices(info.free, info.node.hardware, shape):
            if shares_with(info.free.cards[index], shape):
                return Placement(info.node.id, (index,))
    return None


def _beside_the_smallest_job(infos: list[NodeInfo], shape: Shape) -> Placement:
    """A request for one GPU stalls every GPU of the job that it pauses."""

    def stalled(option: tuple[NodeInfo, int]) -> int:
        info, index = option
        return sum(len(a.devices) for a in info.allocations.values() if index in a.devices)

    options = [(r, i) for r in infos for i in usable_devices(r.free, r.node.hardware, shape)]
    info, index = min(options, key=stalled)
    return Placement(info.node.id, (index,))


def _in_one_domain(
    state: ClusterState, workload: Workload, infos: Iterator[Found], least: int, most: int
) -> Iterator[Found]:
    job = workload.job
    levels = levels_for(state, job)
    if not levels and not job.within and not workload.start_on:
        return infos
    found = list(islice(infos, NODES_COMPARED + 4 * most))
    chosen = tightest(found, levels, job.within, min(most, len(found)))
    if len(chosen) < most and job.within:
        found += infos
        sizes = (size for size in range(min(most, len(found)), least - 1, -1))
        chosen = next(filter(None, (tightest(found, levels, job.within, n) for n in sizes)), [])
    if workload.start_on and not workload.attempt:
        chosen.sort(key=lambda each: each[0].node.id != workload.start_on)
    return iter(chosen)
