"""Which cards quiet replicas share, going by their loads.

Memory is booked, but load is not, since it changes with each request. So a replica joins a card
only while there is time to spare on it, and the rest of that time is headroom for them all.
No other work may book it. A job that did would drive a replica off the card, be preempted to make
room for it, and start again beside the next.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from tidelane.core.placement.feasibility import suits
from tidelane.core.services.targets import Target
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Placement, accepts, booked_shape, colocates
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import Stage
from tidelane.model.units import WHOLE_GPU

JOIN_LOAD = 0.8
"""Of a card's time, with the newcomer's load."""
PART_LOAD = 1.0


class SharedCard(NamedTuple):
    info: NodeInfo
    device: int
    replicas: list[Allocation]
    """Those that are colocated and awake, and not being moved away."""
    load: float

    @property
    def placement(self) -> Placement:
        return Placement(self.info.node.id, (self.device,))


class Colocation:
    def __init__(self, state: ClusterState, targets: Mapping[str, Target]) -> None:
        self._state, self._targets = state, targets
        self._needed_ns, self._needed = -1, list[SharedCard]()
        """Found once for all the idle services that ask at one time."""

    def load_of(self, service: str, joining: int = 0) -> float:
        """The part of a card's time that each replica takes. The gateway loads them evenly."""
        state, target = self._state, self._targets[service]
        replicas = max(target.index.awake.count - len(target.moves) + joining, 1)
        slots = replicas * state.workloads[service].service.concurrency
        return min(state.demand.average(service) / slots, 1)

    def applies_to(self, service: Workload) -> bool:
        return len(self._targets) > 1 and colocates(service)

    def card(self, info: NodeInfo, device: int) -> SharedCard:
        awake = list(self._awake_on(info, device))
        return self._card(
            info, device, awake, {r.workload: self.load_of(r.workload) for r in awake}
        )

    def cards(self) -> list[SharedCard]:
        """Each that has a colocated replica awake."""
        state, loads = self._state, dict[str, float]()
        places = defaultdict[tuple[str, int], list[Allocation]](list)
        for id_, target in self._targets.items():
            if target.index.awake.count and colocates(state.workloads[id_]):
                loads[id_] = self.load_of(id_)
                for replica in target.index.awake.all():
                    if replica.shape.colocated:
                        places[replica.node, replica.devices[0]].append(replica)
        cards = (
            self._card(state.node_infos[node], device, awake, loads)
            for (node, device), awake in places.items()
        )
        return [card for card in cards if card.replicas]

    def places_for(
        self,
        service: Workload,
        load: float,
        cards: Iterable[SharedCard],
        excluded: Container[str] = (),
    ) -> list[SharedCard]:
        """The cards that have memory and time for one more replica, the fullest first."""
        roomy = [
            card
            for card in cards
            if card.load + load <= JOIN_LOAD
            and card.info.node.id not in excluded
            and self._has_room(card, service)
        ]
        return sorted(roomy, key=lambda c: (_is_wanted_back(c.info), -len(c.replicas), -c.load))

    def has_place_for(self, service: Workload) -> bool:
        """Whether an idle replica of it could be on a card that others need anyway."""
        if self._needed_ns != self._state.now:
            self._needed_ns, self._needed = (
                self._state.now,
                [
                    card
                    for card in self.cards()
                    if card.load <= JOIN_LOAD
                    and any(self._targets[each.workload].awake for each in card.replicas)
                ],
            )
        return any(self._has_room(card, service) for card in self._needed)

    def _has_room(self, card: SharedCard, service: Workload) -> bool:
        info, shape = card.info, service.shape
        return (
            info.planned.cards[card.device].unclaimed_mib >= shape.gpu_memory_mib
            and all(each.workload != service.id for each in card.replicas)
            and card.device not in info.hot
            and accepts(shape.models, info.node.hardware.devices[card.device].model)
            and info.fits_on(booked_shape(service), (card.device,), info.planned)
            and suits(self._state, info, service)
        )

    def has_time_for(self, sleeper: Allocation) -> bool:
        """Whether it could wake without having to be parted from its neighbours."""
        if not sleeper.shape.colocated:
            return True
        card = self.card(self._state.node_infos[sleeper.node], sleeper.devices[0])
        if any(each.workload == sleeper.workload for each in card.replicas):
            return False
        return not card.replicas or card.load + self.load_of(sleeper.workload, 1) <= PART_LOAD

    def is_shared(self, replica: Allocation) -> bool:
        return any(self._neighbours(replica))

    def costs_nothing(self, replica: Allocation) -> bool:
        """Whether its card would be kept from jobs without it, for a replica that is wanted."""
        return any(
            each.stage is Stage.RUNNING and self._targets[each.workload].awake
            for each in self._neighbours(replica)
        )

    def _neighbours(self, replica: Allocation) -> Iterator[Allocation]:
        if replica.shape.colocated:
            for each in self._awake_on(self._state.node_infos[replica.node], replica.devices[0]):
                moves = self._targets[each.workload].moves
                if each.workload != replica.workload and each.id not in moves:
                    yield each

    def _awake_on(self, info: NodeInfo, device: int) -> Iterator[Allocation]:
        devices = (device,)
        for each in info.allocations.values():
            if each.devices == devices and each.shape.colocated:
                target = self._targets.get(each.workload)
                if target and target.index.set_of.get(each.id) is target.index.awake:
                    yield each

    def _card(
        self, info: NodeInfo, device: int, awake: list[Allocation], loads: Mapping[str, float]
    ) -> SharedCard:
        replicas = [each for each in awake if each.id not in self._targets[each.workload].moves]
        return SharedCard(info, device, replicas, sum(loads[each.workload] for each in replicas))


def _is_wanted_back(info: NodeInfo) -> bool:
    """Whether replicas may soon have to leave the node, for a job that would use all of it."""
    return any(min(card[:2]) == WHOLE_GPU for card in info.planned.cards)
