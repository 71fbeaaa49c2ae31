"""The one search for victims: which nodes to open, and who leaves them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from tidelane.core.orders import Seat, unit_of
from tidelane.core.placement.devices import seat_in
from tidelane.core.placement.domains import by_domain
from tidelane.core.placement.search import needed_until_ns, rooms_for, selector_of, suits
from tidelane.core.planning.holdings import Holdings
from tidelane.core.planning.rights import Rights
from tidelane.core.planning.shedding import may_shed, shed
from tidelane.core.planning.victims import Price, Victim, cheapest, displace, price
from tidelane.core.quota.allowance import allowance_for, gpu_milli, is_short_of_quota
from tidelane.core.state.free import Free, accepts, fits, host_fits
from tidelane.core.state.room import Room
from tidelane.model.records import Allocation
from tidelane.model.states import LEAVING

# The search is bounded by counted work, so that it costs the same in any size of fleet.
PLANS_COMPARED = 8
MOST_NODES_TRIED = 128
DOMAINS_COMPARED = 6


class Plan(NamedTuple):
    price: Price
    victims: list[Victim]
    free: Free
    """What will be free on the node once they have left."""


class Outcome(NamedTuple):
    seats: list[Seat]
    victims: list[Victim]
    unbeatable: bool
    """Nobody leaves to make room, only to make quota, if at all."""


def make_room(rights: Rights, count: int, barred: Collection[str]) -> Outcome | None:
    """Displace until `count` seats will be free. If that cannot be done, nothing changes."""
    state, workload = rights.state, rights.claimant
    if not (state.in_transit or rights.might_displace_anyone()):
        return None
    # Those who leave to make quota may make the room as well, or the other way round.
    orders = [False]
    if is_short_of_quota(state, workload, count):
        if not may_shed(rights):
            return None
        orders = [True, False]
    labels: list[str | None] = [None]
    if not workload.is_service:
        job = workload.job
        labels = [job.prefer_within, job.within] if job.prefer_within else [job.within]
    for label in labels:
        attempts = [
            partial(_attempt, rights, rooms, count, barred, shed_first)
            for rooms in _choices(rights, label, count, barred)
            for shed_first in orders
        ]
        if outcome := _cheapest_of(rights, attempts):
            return outcome
    return None


def plan_on(
    rights: Rights, room: Room, enough: Callable[[Free], bool], among: Iterable[Allocation]
) -> Plan | None:
    """The cheapest victims that make `enough` true of the node."""
    if enough(room.planned):
        return Plan(price(()), [], room.planned)
    yielding = [a for a in among if a.stage not in LEAVING and rights.over(a)]
    found = cheapest(room, yielding, rights.ladder, enough, rights.overreaches)
    return found and Plan(price(found[0]), *found)


def displace_for(rights: Rights, victims: Sequence[Victim]) -> None:
    state = rights.state
    for victim in victims:
        displace(state, victim, rights.claimant.name, state.now + rights.within_ns)


def _cheapest_of(
    rights: Rights, attempts: Sequence[Callable[[], Outcome | None]]
) -> Outcome | None:
    state, mark = rights.state, rights.state.mark()
    if len(attempts) > 1:
        priced = []
        for number, attempt in enumerate(attempts):
            if outcome := attempt():
                if outcome.unbeatable:
                    return outcome
                priced.append((price(outcome.victims), number))
            state.roll_back(mark)
        attempts = [attempts[min(priced)[1]]] if priced else []
    outcome = attempts[0]() if attempts else None
    if outcome is None:
        state.roll_back(mark)
    return outcome


def _choices(
    rights: Rights, label: str | None, count: int, barred: Collection[str]
) -> list[list[Room] | None]:
    """The sets of nodes to choose among: the likeliest domains, or None for the whole fleet."""
    if label is None:
        return [None]
    rooms = [(room, place) for place, room in enumerate(_candidates(rights, barred, 4096))]
    within = None if rights.claimant.is_service else rights.claimant.job.within
    groups = by_domain(rooms, within) if within and within != label else [rooms]
    domains = [d for group in groups for d in by_domain(group, label) if len(d) >= count]
    domains.sort(key=lambda domain: sum(place for _, place in domain[:count]))
    return [[room for room, _ in domain] for domain in domains[:DOMAINS_COMPARED]]


def _candidates(rights: Rights, barred: Collection[str], most_free: int) -> Iterator[Room]:
    """Nodes with room, then those that are being left, then those that could be."""
    state, workload = rights.state, rights.claimant
    selector, until_ns = selector_of(state, workload), needed_until_ns(state, workload)
    free = [room for room, _, _ in islice(rooms_for(state, workload, barred), most_free)]
    leaving = [
        room
        for room in state.in_transit.values()
        if fits(room.planned, room.node.hardware, workload.shape) and suits(state, room, workload)
    ]
    held: Iterable[Room] = ()
    if rights.might_displace_anyone():
        held = state.part(Holdings).prospects(workload.shape, selector, rights.over_party)
    seen = set(barred)
    for room in chain(free, leaving, held):
        if room.node.id not in seen and until_ns < room.node.expires_ns:
            seen.add(room.node.id)
            yield room


def _attempt(
    rights: Rights, rooms: list[Room] | None, count: int, barred: Collection[str], shed_first: bool
) -> Outcome | None:
    state, workload = rights.state, rights.claimant
    victims: list[Victim] = []
    if shed_first:
        models = [m for m in +state.census.gpus if accepts(workload.shape.models, m)]
        ways = (shed(rights, model, gpu_milli(workload, count)) for model in models)
        victims += next((way for way in ways if way), [])
    for_quota = len(victims)
    plans = _plans(rights, rooms or _candidates(rights, barred, count), count)
    allowed = rooms and {room.node.id for room in rooms}
    seats: list[Seat] = []
    while len(seats) < count <= len(seats) + len(plans):
        name = min(plans, key=lambda name: plans[name].price)
        plan: Plan | None = plans.pop(name)
        room = state.rooms[name]
        # The victims so far may have been all that their queue had borrowed.
        if (plan := _plan(rights, room) if victims and seats else plan) is None:
            continue
        also_left = [m.node for victim in plan.victims for m in unit_of(state, victim.allocation)]
        displace_for(rights, plan.victims)
        victims += plan.victims
        seats.append(seat_in(room, plan.free, workload.shape))
        for other in dict.fromkeys(also_left) if len(seats) < count else ():
            taken = other in barred or any(seat.node == other for seat in seats)
            if not taken and (not allowed or other in allowed):
                room = state.rooms[other]
                if suits(state, room, workload) and (again := _plan(rights, room)):
                    plans[other] = again
    if len(seats) < count or (over_quota := settle_quota(rights, seats)) is None:
        return None
    return Outcome(seats, victims + over_quota, len(victims) == for_quota and not over_quota)


def _plans(rights: Rights, rooms: Iterable[Room], count: int) -> dict[str, Plan]:
    state, workload = rights.state, rights.claimant
    allowance = allowance_for(state, workload, planned=True)
    if allowance and not is_short_of_quota(state, workload, count):
        milli = gpu_milli(workload, 1)
        rooms = (room for room in rooms if allowance.has(room.model, milli))
    plans: dict[str, Plan] = {}
    gratis = 0
    for room in islice(rooms, MOST_NODES_TRIED + 2 * count):
        if plan := _plan(rights, room):
            plans[room.node.id] = plan
            gratis += not plan.victims
            if gratis == count or len(plans) == count + PLANS_COMPARED:
                break
    return plans


def _plan(rights: Rights, room: Room) -> Plan | None:
    shape, hardware = rights.claimant.shape, room.node.hardware
    among: Iterable[Allocation] = room.allocations.values()
    if host_fits(room.planned, shape):
        among = [allocation for allocation in among if allocation.devices]
    return plan_on(rights, room, lambda free: fits(free, hardware, shape), among)


def settle_quota(rights: Rights, seats: Sequence[Seat]) -> list[Victim] | None:
    """The further victims that bring the seats within the queue's limits, if any can."""
    allowance = allowance_for(rights.state, rights.claimant, planned=True)
    if allowance is None:
        return []
    shape, victims = rights.claimant.shape, list[Victim]()
    by_model: dict[str, int] = {}
    for seat in seats:
        for index in seat.devices:
            device = rights.state.nodes[seat.node].hardware.devices[index]
            milli = shape.share_of(device.memory_mib)[0]
            by_model[device.model] = by_model.get(device.model, 0) + milli
    for model, milli in by_model.items():
        victims += shed(rights, model, milli, allowance) or []
        if not allowance.take(model, milli):
            return None
    return victims
