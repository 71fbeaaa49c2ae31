"""Moving replicas: apart where a shared card gets busy, and together where jobs wait for GPUs.

A move wakes or starts one more replica, and the old one rests once that is ready, so no request
is lost. Moves are not journaled. After a restart the extra replica is surplus like any other.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import ceil

from tidelane.core.placement.devices import placement_on
from tidelane.core.placement.feasibility import suits
from tidelane.core.preemption.claim import USUAL, Claim, Grounds
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.colocation import JOIN_LOAD, PART_LOAD, Colocation, SharedCard
from tidelane.core.services.targets import Target
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import Cause
from tidelane.core.state.resources import Placement, colocates, fits
from tidelane.model.hosting import is_adopted
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import Stage
from tidelane.model.units import MINUTE, WHOLE_GPU

SETTLED_NS = MINUTE
"""A replica that woke for a short burst is left where it is."""
STARTS_APART = 10
"""A replica lives for so many of its cold starts before it is moved for the sake of packing."""
NEGLIGIBLE_LOAD = 0.05
MAX_SOURCES = 8
"""The cards, and the nodes, that one look tries to empty."""


class Rebalancer:
    def __init__(
        self, scheduler: Scheduler, targets: Mapping[str, Target], colocation: Colocation
    ) -> None:
        self._state, self._scheduler = scheduler.state, scheduler
        self._targets, self._colocation = targets, colocation
        self._cards: dict[Placement, SharedCard] = {}

    def part_busy_cards(self) -> bool:
        """Returns whether any card is shared."""
        self._cards = {card.placement: card for card in self._colocation.cards()}
        for card in [card for card in self._cards.values() if card.load > PART_LOAD]:
            self._part(card)
        return any(len(card.replicas) > 1 for card in self._cards.values())

    def consolidate(self, smallest_job: int) -> bool:
        """Each move leaves fewer cards in use or a fuller node, so they come to an end.

        Returns whether services hold GPUs to spare that the job, or a replica, could have.
        """
        held = self._replicas_by_node() if smallest_job else {}
        idle = sum(_idle_cards(self._state.node_infos[node]) for node in held)
        cards = sorted(self._cards.values(), key=lambda card: (len(card.replicas), card.load))
        spare = _cards_to_spare(cards) if len(self._targets) > 1 else 0
        is_worth_it = 0 < smallest_job <= idle + self._surplus_gpus() + spare
        missing = self._state.missing_replicas.items()
        lacking = [id_ for id_, each in missing if each.outcome.blocked is Cause.NO_ROOM]
        if spare and (lacking or (is_worth_it and idle < smallest_job)):
            starts_apart = 0 if any(map(self._is_in_need, lacking)) else STARTS_APART
            # A job that was offloaded on a card gets it back with no work lost.
            cards.sort(key=lambda card: not _has_offloaded_job(self._state, card))
            for card in cards[:MAX_SOURCES]:
                self._empty_card(self._cards[card.placement], starts_apart)
        if 0 < smallest_job <= idle:
            self._gather_on_few_nodes(held)
        return is_worth_it or bool(spare and lacking)

    def _is_in_need(self, service: str) -> bool:
        target, spec = self._targets[service], self._state.workloads[service].service
        return target.index.awake.count < max(spec.replicas.min, target.in_use)

    def _replicas_by_node(self) -> dict[str, list[Allocation]]:
        staying = defaultdict[str, list[Allocation]](list)
        for target in self._targets.values():
            for replica in target.index.awake.all():
                if replica.id not in target.moves:
                    staying[replica.node].append(replica)
        return staying

    def _surplus_gpus(self) -> int:
        workloads = self._state.workloads
        return sum(
            max(target.index.awake.count - len(target.moves) - target.awake, 0)
            * workloads[id_].shape.gpus
            for id_, target in self._targets.items()
            if not colocates(workloads[id_])
        )

    def _part(self, card: SharedCard) -> None:
        """The lightest replica whose leaving is enough, or else the heaviest."""
        loads = {each.id: self._colocation.load_of(each.workload) for each in card.replicas}
        if card.load - max(loads.values()) < NEGLIGIBLE_LOAD:
            return  # One busy replica, beside some that hardly ever need the card.
        by_load = sorted(card.replicas, key=lambda each: loads[each.id])
        enough = [each for each in by_load if card.load - loads[each.id] <= JOIN_LOAD]
        for replica in filter(self._may_move, enough + by_load[::-1]):
            service = self._state.workloads[replica.workload]
            elsewhere = self._state.node_infos.keys() - self._domain_of(replica)
            claim = Claim(service, 1, USUAL, excluded=elsewhere, essential=False)
            if self._to_shared_card(replica, list(self._cards.values())) or self._move(
                replica, claim
            ):
                return

    def _empty_card(self, card: SharedCard, starts_apart: int) -> None:
        now_ns, targets = self._state.now, self._targets
        if not card.replicas or not all(
            each.started_ns + starts_apart * targets[each.workload].index.start_ns <= now_ns
            and self._may_gather(each)
            for each in card.replicas
        ):
            return
        others = [each for each in self._cards.values() if each is not card and each.replicas]
        if not all(self._has_a_place(replica, others) for replica in card.replicas):
            return
        mark, cards = self._state.mark(), dict(self._cards)
        by_load = sorted(card.replicas, key=lambda r: -self._colocation.load_of(r.workload))
        if not all(self._to_shared_card(each, list(self._cards.values())) for each in by_load):
            self._state.roll_back(mark)
            self._cards = cards
            for replica in card.replicas:
                self._targets[replica.workload].moves.pop(replica.id, None)

    def _has_a_place(self, replica: Allocation, cards: Sequence[SharedCard]) -> bool:
        """A quick test, since most tries to empty a card fail."""
        spare = JOIN_LOAD - self._colocation.load_of(replica.workload)
        mib = replica.shape.gpu_memory_mib
        return any(
            card.load <= spare and card.info.planned.cards[card.device].unclaimed_mib >= mib
            for card in cards
        )

    def _gather_on_few_nodes(self, staying: dict[str, list[Allocation]]) -> None:
        held = {node: sum(len(r.devices) for r in each) for node, each in staying.items()}
        partial = [info for node in held if _idle_cards(info := self._state.node_infos[node])]
        partial.sort(key=lambda info: (held[info.node.id], -_idle_cards(info), info.node.id))
        for place, source in enumerate(partial[:MAX_SOURCES]):
            fuller = partial[:place:-1]
            for replica in sorted(staying[source.node.id], key=lambda r: -len(r.devices)):
                if self._may_gather(replica):
                    self._to_fuller_node(replica, fuller)

    def _to_fuller_node(self, replica: Allocation, infos: Sequence[NodeInfo]) -> bool:
        service = self._state.workloads[replica.workload]
        if replica.shape.colocated:
            emptier = self._emptier_nodes(replica, infos)
            cards = [card for card in self._cards.values() if card.info.node.id not in emptier]
            if self._to_shared_card(replica, cards):
                return True
        places = (p for info in infos for p in self._free_places(service, replica, info))
        return self._to_one_of(replica, list(places))

    def _emptier_nodes(self, replica: Allocation, fuller: Sequence[NodeInfo]) -> set[str]:
        partial = {card.info for card in self._cards.values() if _idle_cards(card.info)}
        return {replica.node, *(info.node.id for info in partial.difference(fuller))}

    def _free_places(
        self, service: Workload, replica: Allocation, info: NodeInfo
    ) -> Iterator[Placement]:
        """Those of its sleepers there that have idle cards, and the best for a new replica."""
        cards = info.planned.cards
        sleepers = self._targets[service.id].index.asleep.on.get(info.node.id, {}).values()
        places = [Placement(info.node.id, sleeper.devices) for sleeper in sleepers]
        if fits(info.planned, info.node.hardware, service.shape):
            places.append(placement_on(info, info.planned, service.shape))
        for place in places:
            if all(min(cards[index][:2]) == WHOLE_GPU for index in place.devices):
                yield place

    def _to_shared_card(self, replica: Allocation, cards: Sequence[SharedCard]) -> bool:
        service = self._state.workloads[replica.workload]
        load = self._colocation.load_of(replica.workload)
        found = self._colocation.places_for(service, load, (c for c in cards if c.replicas))
        return self._to_one_of(replica, [card.placement for card in found])

    def _to_one_of(self, replica: Allocation, places: Sequence[Placement]) -> bool:
        """The first where it has a sleeper, or else the first."""
        state, service = self._state, self._state.workloads[replica.workload]
        sleepers = {
            Placement(each.node, each.devices): each
            for each in self._targets[service.id].index.asleep.all()
        }
        for place in sorted(places, key=lambda place: place not in sleepers):
            info = state.node_infos[place.node]
            if self._is_like_home(replica, info) and suits(state, info, service):
                claim = Claim(service, 1, Grounds.NONE, placements=[place], essential=False)
                if place in sleepers:
                    claim = claim.to_resume([sleepers[place]])
                if self._move(replica, claim):
                    return True
        return False

    def _move(self, replica: Allocation, claim: Claim) -> bool:
        target = self._targets[replica.workload]
        before = {each.id for each in target.index.awake.all()}
        if self._scheduler.try_schedule(claim).blocked:
            return False
        successor = next(each for each in target.index.awake.all() if each.id not in before)
        target.moves[replica.id] = successor.id
        for each in (replica, successor) if replica.shape.colocated else ():
            card = self._colocation.card(self._state.node_infos[each.node], each.devices[0])
            self._cards[card.placement] = card
        return True

    def _may_move(self, replica: Allocation) -> bool:
        service, target = self._state.workloads[replica.workload], self._targets[replica.workload]
        if service.rollout or service.not_before_ns or target.index.outgoing.count:
            return False
        if is_adopted(service.spec):
            return False
        is_free = replica.id not in target.moves and replica.id not in target.moves.values()
        return is_free and replica.stage is Stage.RUNNING and replica.size == 1

    def _may_gather(self, replica: Allocation) -> bool:
        """Only for others' sake, so not against its owner's wish or where it would not last."""
        state, target = self._state, self._targets[replica.workload]
        spec = state.workloads[replica.workload].spec
        if spec.preemption == "never" or not state.queues[spec.queue].spec.moves_per_hour:
            return False
        kept = target.lingering(state.now) if replica.shape.colocated else target.awake
        return (
            bool(replica.devices)
            and self._may_move(replica)
            and replica.since_ns + SETTLED_NS <= state.now
            and target.index.awake.count - len(target.moves) <= kept
        )

    def _domain_of(self, replica: Allocation) -> set[str]:
        infos = self._state.node_infos.items()
        return {name for name, info in infos if self._is_like_home(replica, info)}

    def _is_like_home(self, replica: Allocation, info: NodeInfo) -> bool:
        """A move keeps a replica at its site, and does not take it onto a rented node."""
        home = self._state.node_infos[replica.node]
        label = self._state.workloads[replica.workload].service.spread
        return info.labels.get(label) == home.labels.get(label) and info.borrowed <= home.borrowed


def smallest_waiting_job(state: ClusterState, infos: Collection[NodeInfo]) -> int:
    """The fewest GPUs of one of these nodes that a pending or suspended job waits for, or 0."""
    classes = state.pending.classes.values()
    waiting = [alike.head for alike in classes if alike.outcome.blocked in _FOR_ROOM]
    waiting += (state.workloads[id_] for id_ in state.suspended.groups if id_ not in state.services)
    alike = {job.shape: job for job in waiting if job.shape.gpus and not job.held}
    for shape in sorted(alike, key=lambda shape: shape.gpus):
        suited = (info for info in infos if suits(state, info, alike[shape]))
        if any(fits(info.empty, info.node.hardware, shape) for info in suited):
            return shape.gpus
    return 0


_FOR_ROOM = (Cause.NO_ROOM, Cause.NODES_RESERVED)


def _has_offloaded_job(state: ClusterState, card: SharedCard) -> bool:
    here = (each for each in card.info.allocations.values() if each.devices == (card.device,))
    return any(a.stage is Stage.OFFLOADED and a.workload not in state.services for a in here)


def _cards_to_spare(cards: Sequence[SharedCard]) -> int:
    """An estimate, by time and by memory, of how many the others could do without."""
    by_time = sum(min(card.load / JOIN_LOAD, 1) for card in cards)
    by_memory = sum(
        each.shape.gpu_memory_mib / card.info.node.hardware.devices[card.device].memory_mib
        for card in cards
        for each in card.replicas
    )
    return max(len(cards) - ceil(max(by_time, by_memory)), 0)


def _idle_cards(info: NodeInfo) -> int:
    return sum(min(card[:2]) == WHOLE_GPU for card in info.planned.cards)
