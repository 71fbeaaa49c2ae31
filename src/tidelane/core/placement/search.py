"""Seats for a gang or a replica in room that is free."""

from collections.abc import Container, Iterable, Iterator
from itertools import islice

from tidelane.core.orders import Seat
from tidelane.core.placement.devices import seat_in
from tidelane.core.placement.domains import levels_for, tightest
from tidelane.core.placement.index import Indexes
from tidelane.core.placement.offers import Offer, shares_with
from tidelane.core.quota.allowance import Allowance, allowance_for
from tidelane.core.state.free import usable_devices
from tidelane.core.state.room import Room
from tidelane.core.state.state import State
from tidelane.model.hardware import Pairs
from tidelane.model.records import Workload
from tidelane.model.shape import Shape, Sharing

NODES_COMPARED = 256
"""How many nodes with room a gang looks at to find a tight domain."""
NEIGHBOURS_COMPARED = 16

Found = tuple[Room, Offer, str]
"""A node with room, its price and its GPU model."""


def selector_of(state: State, workload: Workload) -> Pairs:
    """The labels that its next nodes must have."""
    selector = workload.shape.selector
    if workload.start_on and not workload.attempt and not state.is_placed(workload.id):
        if workload.is_service or workload.job.nodes.least == 1:
            return (*selector, ("node", workload.start_on))
    elif not workload.is_service and (label := workload.job.within):
        for member in state.members(workload.id)[:1]:
            return (*selector, (label, state.rooms[member.node].labels.get(label, "")))
    return selector


def needed_until_ns(state: State, workload: Workload) -> int:
    return state.now + (0 if workload.is_service else workload.job.max_duration or 0)


def suits(state: State, room: Room, workload: Workload) -> bool:
    """Whether the workload may run on the node at all, whatever is free there."""
    if not room.open or needed_until_ns(state, workload) >= room.node.expires_ns:
        return False
    return room.matches(selector_of(state, workload))


def rooms_for(
    state: State, workload: Workload, barred: Container[str], allowance: Allowance | None = None
) -> Iterator[Found]:
    """Nodes on which one member could start now, best first."""
    until_ns = needed_until_ns(state, workload)
    for alike, offer in state.part(Indexes)[selector_of(state, workload)].offers(workload.shape):
        kind = alike.kind
        if until_ns < kind.expires_ns and (not allowance or allowance.has(kind.model, offer.milli)):
            for name, room in alike.rooms.items():
                if name not in barred:
                    yield room, offer, kind.model


def find_seats(
    state: State,
    workload: Workload,
    least: int,
    barred: Container[str] = (),
    most: int = 0,
    planned_quota: bool = False,
) -> list[Seat]:
    """From `least` to `most` seats on distinct nodes and within quota, or else none."""
    allowance = allowance_for(state, workload, planned_quota)
    shape, most = workload.shape, max(least, most)
    rooms = rooms_for(state, workload, barred, allowance)
    if workload.is_service or workload.job.nodes.most == 1:
        return _one_seat(state, workload, rooms)
    found = _in_one_domain(state, workload, rooms, least, most)
    seats = []
    for room, offer, model in found:
        if not allowance or allowance.take(model, offer.milli):
            seats.append(seat_in(room, room.free, shape, offer.card))
            if len(seats) == most:
                break
    return seats if len(seats) >= least else []


def _one_seat(state: State, workload: Workload, rooms: Iterator[Found]) -> list[Seat]:
    shape = workload.shape
    for room, offer, _ in rooms:
        if workload.is_service and offer.shared and shape.gpus == 1:
            others = (other for other, _, _ in islice(rooms, NEIGHBOURS_COMPARED))
            return [_beside_the_smallest_job([room, *others], shape)]
        if not workload.is_service and (label := workload.job.within) and label not in room.labels:
            continue
        if shape.gpu_memory_mib and shape.gpus == 1 and _every_card_is_wanted(state):
            # Few jobs fit beside a replica, so one that does leaves the idle cards to the others.
            nearby = (room, *(other for other, _, _ in islice(rooms, NODES_COMPARED)))
            return [_beside_a_replica(nearby, shape) or seat_in(room, room.free, shape, offer.card)]
        return [seat_in(room, room.free, shape, offer.card)]
    return []


def _every_card_is_wanted(state: State) -> bool:
    lines = state.waiting.lines.items() if state.services else ()
    wanted = sum(r.shape.gpus * r.shape.milli * r.nodes.least * len(line) for r, line in lines)
    return wanted >= state.part(Indexes)[()].free_milli > 0


def _beside_a_replica(rooms: Iterable[Room], shape: Shape) -> Seat | None:
    for room in rooms if shape.sharing is Sharing.YIELDS else ():
        for index in usable_devices(room.free, room.node.hardware, shape):
            if shares_with(room.free.cards[index], shape):
                return Seat(room.node.id, (index,))
    return None


def _beside_the_smallest_job(rooms: list[Room], shape: Shape) -> Seat:
    """A request for one GPU stalls every GPU of the job that it pauses."""

    def stalled(option: tuple[Room, int]) -> int:
        room, index = option
        return sum(len(a.devices) for a in room.allocations.values() if index in a.devices)

    options = [(r, i) for r in rooms for i in usable_devices(r.free, r.node.hardware, shape)]
    room, index = min(options, key=stalled)
    return Seat(room.node.id, (index,))


def _in_one_domain(
    state: State, workload: Workload, rooms: Iterator[Found], least: int, most: int
) -> Iterator[Found]:
    job = workload.job
    levels = levels_for(state, job)
    if not levels and not job.within and not workload.start_on:
        return rooms
    found = list(islice(rooms, NODES_COMPARED + 4 * most))
    chosen = tightest(found, levels, job.within, min(most, len(found)))
    if len(chosen) < most and job.within:
        found += rooms
        sizes = (size for size in range(min(most, len(found)), least - 1, -1))
        chosen = next(filter(None, (tightest(found, levels, job.within, n) for n in sizes)), [])
    if workload.start_on and not workload.attempt:
        chosen.sort(key=lambda each: each[0].node.id != workload.start_on)
    return iter(chosen)
