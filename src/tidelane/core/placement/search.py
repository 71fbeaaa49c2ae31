"""Nodes and devices for a gang, among those that are free."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Set
from functools import partial
from itertools import chain, islice

from tidelane.core.placement.devices import placement_on
from tidelane.core.placement.domains import levels_for, tightest
from tidelane.core.placement.feasibility import needed_until_ns, selector_of
from tidelane.core.placement.index import NodeIndexes
from tidelane.core.placement.lending import barred_nodes, interrupting_nodes, own_nodes
from tidelane.core.placement.scoring import Score, shares_with
from tidelane.core.quota.limits import Headroom
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.data import Distance
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import SMALL_JOBS, Placement, usable_devices
from tidelane.model.data import CopyStage
from tidelane.model.records import Workload
from tidelane.model.shape import Shape, Sharing
from tidelane.model.specs.dataset import SITE_LABEL

NODES_COMPARED = 256
"""How many nodes with room a gang looks at to find a tight domain."""
NEIGHBOURS_COMPARED = 16

Candidate = tuple[NodeInfo, Score]


class Placer:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._indexes = state, NodeIndexes(state)

    def has_room(self, workload: Workload) -> bool:
        """Whether one member would fit somewhere now. It is much quicker than `find`."""
        return self._indexes[workload.shape.selector].holds(workload.shape)

    def has_room_with_data(self, workload: Workload) -> bool:
        """The same, leaving out the nodes that are known to lack its data."""
        index, shape = self._indexes[workload.shape.selector], workload.shape
        if not (has_room := index.holds(shape)) or not workload.spec.data:
            return has_room
        among = self._state.data.admitted_among(workload)
        return among is None or index.holds_among(shape, among)

    def free_gpu_milli(self) -> int:
        (index := self._indexes[()]).refresh()
        return index.free_milli

    def nodes_with_gpus_for(self, shape: Shape) -> frozenset[str]:
        """Those on which the GPUs of one member are free, if not its cores and memory."""
        return frozenset(
            name
            for alike in self._indexes[shape.selector].classes()
            if len(usable_devices(alike.free, alike.kind.hardware, shape)) >= shape.gpus
            for name in alike.infos
        )

    def candidates(
        self, workload: Workload, excluded: Container[str] = (), headroom: Headroom | None = None
    ) -> Iterator[Candidate]:
        """Nodes on which one member could start now, best first."""
        if not workload.spec.data:
            return self._with_room(workload, excluded, headroom)
        data, with_room = self._state.data, partial(self._with_room, workload, excluded, headroom)
        if (among := data.admitted_among(workload)) is None and data.is_assumed(workload):
            found = self._nearest_first(workload, with_room)
        else:
            found = with_room(among) if among != set() else iter(())
        return (each for each in found if data.admits(workload, each[0]))

    def _nearest_first(
        self, workload: Workload, with_room: Callable[[Set[str] | None], Iterator[Candidate]]
    ) -> Iterator[Candidate]:
        """It looks no further than it must: a node at the nearest site cannot be beaten."""
        state, data = self._state, self._state.data
        begun = data.nodes_with_any(workload.spec.data, *CopyStage)
        nearest = data.nearest_bare(workload, [*state.capacity.labels.get(SITE_LABEL, ()), None])

        def distance(candidate: Candidate) -> Distance:
            return data.distance(workload, candidate[0])

        bare, further = (each for each in with_room(None) if each[0].node.id not in begun), []
        for each in chain(sorted(with_room(begun), key=distance) if begun else (), bare):
            if distance(each) <= nearest:
                yield each
            else:
                further.append(each)
        yield from sorted(further, key=distance)

    def _with_room(
        self,
        workload: Workload,
        excluded: Container[str],
        headroom: Headroom | None,
        among: Set[str] | None = None,
    ) -> Iterator[Candidate]:
        state = self._state
        until_ns = needed_until_ns(state, workload)
        barred = barred_nodes(state, workload) if state.advance_reservations.on_node else ()
        # Classes do not tell apart nodes with a few small jobs from those with none.
        counts_small_jobs = SMALL_JOBS in dict(workload.shape.resources)
        for alike, score in self._indexes[selector_of(state, workload)].scores(workload.shape):
            if until_ns >= alike.kind.expires_ns:
                continue
            if headroom and headroom.obstacle_on(alike.kind.model, score.milli):
                continue
            infos = alike.infos
            if among is not None:
                infos = {name: infos[name] for name in sorted(infos.keys() & among)}
            for name, info in infos.items():
                if name in excluded or name in barred:
                    continue
                if not counts_small_jobs or info.holds(workload.shape):
                    yield info, score

    def find(
        self,
        workload: Workload,
        min_nodes: int,
        max_nodes: int = 0,
        excluded: Collection[str] = (),
        headroom: Headroom | None = None,
    ) -> list[Placement]:
        """As many placements as the range allows, on distinct nodes, or else none."""
        state = self._state
        if state.advance_reservations.on_node:
            own, interrupting = own_nodes(state, workload), interrupting_nodes(state, workload)
            others = state.node_infos.keys() - own if own else set[str]()
            for avoided in (others, interrupting):
                if avoided and (
                    found := self._find(
                        workload, min_nodes, max_nodes, {*avoided, *excluded}, headroom
                    )
                ):
                    return found
        return self._find(workload, min_nodes, max_nodes, excluded, headroom)

    def _find(
        self,
        workload: Workload,
        min_nodes: int,
        max_nodes: int,
        excluded: Collection[str],
        headroom: Headroom | None,
    ) -> list[Placement]:
        candidates = self.candidates(workload, excluded, headroom)
        if workload.spec.nodes.max == 1:
            return self._on_one_node(workload, candidates)
        placements, max_nodes, over_quota = [], max(min_nodes, max_nodes), set[str]()
        left = headroom and headroom.copy()
        for info, score in self._in_one_domain(workload, candidates, min_nodes, max_nodes):
            if left and not left.take(info.model, score.milli):
                over_quota.add(info.model)
                continue
            placements.append(placement_on(info, info.free, workload.shape, score.card))
            if len(placements) == max_nodes:
                break
        if len(placements) >= min_nodes:
            return placements
        if not over_quota:
            return []
        # The domain was chosen for its room. Another may be of a model that the quota covers.
        others = {n for n, info in self._state.node_infos.items() if info.model in over_quota}
        return self._find(workload, min_nodes, max_nodes, others.union(excluded), headroom)

    def _on_one_node(self, workload: Workload, candidates: Iterator[Candidate]) -> list[Placement]:
        shape, within = workload.shape, workload.spec.within
        if within:
            candidates = (each for each in candidates if within in each[0].labels)
        for info, score in candidates:
            if score.shared and shape.gpus == 1 and workload.is_service:
                others = (other for other, _ in islice(candidates, NEIGHBOURS_COMPARED))
                return [_beside_the_smallest_job([info, *others], shape)]
            if shape.gpu_memory_mib and shape.gpus == 1 and self._every_card_is_wanted():
                # Few jobs fit beside a replica, so one that does leaves the idle cards to others.
                nearby = (info, *(other for other, _ in islice(candidates, NODES_COMPARED)))
                if placement := _beside_a_replica(nearby, shape):
                    return [placement]
            return [placement_on(info, info.free, shape, score.card)]
        return []

    def _every_card_is_wanted(self) -> bool:
        classes = self._state.pending.classes.items() if self._state.services else ()
        wanted = sum(k.shape.gpus * k.shape.milli * k.nodes.min * len(c.jobs) for k, c in classes)
        return wanted >= self._indexes[()].free_milli > 0

    def _in_one_domain(
        self, workload: Workload, candidates: Iterator[Candidate], min_nodes: int, max_nodes: int
    ) -> Iterator[Candidate]:
        levels, within = levels_for(self._state, workload.spec), workload.spec.within
        if not levels and not within and not workload.start_on:
            return candidates
        found = list(islice(candidates, NODES_COMPARED + 4 * max_nodes))
        chosen = tightest(found, levels, within, min(max_nodes, len(found)))
        if len(chosen) < max_nodes and within:
            found += candidates
            sizes = range(min(max_nodes, len(found)), min_nodes - 1, -1)
            chosen = next(filter(None, (tightest(found, levels, within, n) for n in sizes)), [])
        if workload.start_on and not workload.attempt:
            chosen.sort(key=lambda each: each[0].node.id != workload.start_on)
        return iter(chosen)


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

    options = [(n, i) for n in infos for i in usable_devices(n.free, n.node.hardware, shape)]
    info, index = min(options, key=stalled)
    return Placement(info.node.id, (index,))
