"""Keeping replicas, awake and asleep, at each site, so that losing one loses no service."""

from collections import Counter, deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from tidelane.core.lifecycle.transitions import Placement
from tidelane.core.services.replica_index import ReplicaIndex
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Node, Record, Workload
from tidelane.model.states import Stage


class Domains:
    """The open nodes that have each value of a label."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._by_label: dict[str, dict[str, set[str]]] = {}
        state.watchers.append(self._swapped)

    def __getitem__(self, label: str) -> dict[str, set[str]]:
        if label not in self._by_label:
            domains = self._by_label[label] = {}
            for name, info in sorted(self._state.node_infos.items()):
                if info.open and label in info.labels:
                    domains.setdefault(info.labels[label], set()).add(name)
        return self._by_label[label]

    def _swapped(self, before: Record | None, after: Record | None) -> None:
        if type(after or before) is Node:
            self._by_label.clear()


def bare_domains(
    state: ClusterState, service: Workload, index: ReplicaIndex, wanted: int
) -> list[set[str]]:
    """The nodes of each domain that has no replica awake, while another has one to spare."""
    label = service.service.spread
    if len(domains := state.domains[label]) < 2:
        return []
    # Counted as in `spread_minimum`, or a replica would be started here only to be rested there.
    served = {_domain(state, node, label) for node in index.awake.on}
    bare = [nodes for domain, nodes in domains.items() if domain not in served]
    return bare if len(served) < wanted else []


def spread_minimum(
    state: ClusterState, service: Workload, index: ReplicaIndex, wanted: int
) -> set[str]:
    """One replica of each domain, which is not to be rested. Those that are ready come first."""
    label = service.service.spread
    if len(state.domains[label]) < 2:
        return set()
    firsts: dict[str, str] = {}
    for replica in sorted(index.awake.all(), key=lambda r: (r.stage is not Stage.RUNNING, r.rank)):
        firsts.setdefault(_domain(state, replica.node, label), replica.id)
    return set(list(firsts.values())[:wanted])


def evenly(
    state: ClusterState, service: Workload, index: ReplicaIndex, placements: list[Placement]
) -> Iterator[Placement]:
    """These seats, best first, but always from a domain that has the fewest replicas by then."""
    label = service.service.spread
    if len(state.domains[label]) < 2:
        yield from placements
        return
    counts = Counter(
        _domain(state, replica.node, label)
        for shelf in (index.awake, index.going_to_sleep, index.asleep)
        for replica in shelf.all()
    )
    places: dict[str, deque[int]] = {}
    for place, placement in enumerate(placements):
        places.setdefault(_domain(state, placement.node, label), deque()).append(place)
    turns = [(counts[domain], left.popleft(), domain) for domain, left in places.items()]
    heapify(turns)
    while turns:
        (count, place, domain), size = heappop(turns), index.size
        yield placements[place]
        if places[domain]:
            heappush(turns, (count + index.size - size, places[domain].popleft(), domain))


def _domain(state: ClusterState, node: str, label: str) -> str:
    """Nodes without the label count as one more domain, though none is started for its sake."""
    return state.node_infos[node].labels.get(label, "")
