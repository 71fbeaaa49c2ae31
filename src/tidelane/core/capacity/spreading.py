"""Keeping replicas, awake and asleep, at each site, so that losing one loses no service."""

from collections import Counter, deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from tidelane.core.capacity.roster import Roster
from tidelane.core.orders import Seat
from tidelane.core.state.state import State
from tidelane.model.records import Node, Record, Workload
from tidelane.model.states import Stage


class Domains:
    """The open nodes that have each value of a label."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._by_label: dict[str, dict[str, set[str]]] = {}
        state.watchers.append(self._swapped)

    def __getitem__(self, label: str) -> dict[str, set[str]]:
        if label not in self._by_label:
            domains = self._by_label[label] = {}
            for name, room in sorted(self._state.rooms.items()):
                if room.open and label in room.labels:
                    domains.setdefault(room.labels[label], set()).add(name)
        return self._by_label[label]

    def _swapped(self, before: Record | None, after: Record | None) -> None:
        if type(after or before) is Node:
            self._by_label.clear()


def bare_domains(state: State, service: Workload, roster: Roster, wanted: int) -> list[set[str]]:
    """The nodes of each domain that has no replica awake, while another has one to spare."""
    label = service.service.spread
    if len(domains := state.part(Domains)[label]) < 2:
        return []
    # Counted as in `outposts`, or a replica would be started here only to be rested there.
    served = {_domain(state, node, label) for node in roster.awake.on}
    bare = [nodes for domain, nodes in domains.items() if domain not in served]
    return bare if len(served) < wanted else []


def outposts(state: State, service: Workload, roster: Roster, wanted: int) -> set[str]:
    """One replica of each domain, which is not to be rested. Those that are ready come first."""
    label = service.service.spread
    if len(state.part(Domains)[label]) < 2:
        return set()
    firsts: dict[str, str] = {}
    for replica in sorted(roster.awake.all(), key=lambda r: (r.stage is not Stage.RUNNING, r.rank)):
        firsts.setdefault(_domain(state, replica.node, label), replica.id)
    return set(list(firsts.values())[:wanted])


def evenly(state: State, service: Workload, roster: Roster, seats: list[Seat]) -> Iterator[Seat]:
    """These seats, best first, but always from a domain that has the fewest replicas by then."""
    label = service.service.spread
    if len(state.part(Domains)[label]) < 2:
        yield from seats
        return
    counts = Counter(
        _domain(state, replica.node, label)
        for shelf in (roster.awake, roster.dozing, roster.asleep)
        for replica in shelf.all()
    )
    places: dict[str, deque[int]] = {}
    for place, seat in enumerate(seats):
        places.setdefault(_domain(state, seat.node, label), deque()).append(place)
    turns = [(counts[domain], left.popleft(), domain) for domain, left in places.items()]
    heapify(turns)
    while turns:
        (count, place, domain), size = heappop(turns), roster.size
        yield seats[place]
        if places[domain]:
            heappush(turns, (count + roster.size - size, places[domain].popleft(), domain))


def _domain(state: State, node: str, label: str) -> str:
    """Nodes without the label count as one more domain, though none is started for its sake."""
    return state.rooms[node].labels.get(label, "")
