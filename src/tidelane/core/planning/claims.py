"""Getting room for a workload: free room if there is any, else from those that it outranks."""

from collections.abc import Callable, Sequence
from functools import partial

from tidelane.core.orders import allocate, move
from tidelane.core.placement.search import find_seats, seat_in, suits
from tidelane.core.planning.victims import Victim, cheapest, displace, ladder, price
from tidelane.core.state.free import Free, book, fits, overdraws
from tidelane.core.state.room import Room
from tidelane.core.state.state import State
from tidelane.core.state.waiting import rank_of
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import IN_TRANSIT, LEAVING, TERMS, Stage
from tidelane.model.units import NEVER


def start(
    state: State, workload: Workload, ranks: Sequence[int], barred: set[str] | None = None
) -> bool:
    """Seat these members of a gang, or this one replica. Nothing changes unless all fit."""
    barred = set(barred or ())
    seats = find_seats(state, workload, len(ranks), barred)
    if len(seats) == len(ranks):
        allocate(state, workload, ranks, seats, Stage.STARTING)
        return True
    mark, seats = state.mark(), []
    while len(seats) < len(ranks):
        plans = [
            (price(plan[0]), name, plan)
            for name, room in state.rooms.items()
            if name not in barred and suits(state, room, workload)
            if (plan := _plan(state, room, workload, partial(_holds, room, workload)))
        ]
        if not plans:
            state.roll_back(mark)
            return False
        _, name, (victims, free) = min(plans)
        _displace(state, victims, workload)
        seats.append(seat_in(state.rooms[name], free, workload.shape))
        barred.add(name)
    allocate(state, workload, ranks, seats, Stage.RESERVED)
    return True


def recall(state: State, unit: Sequence[Allocation]) -> bool:
    """Bring a paused or offloaded gang or replica back onto its own devices."""
    workload = state.workloads[unit[0].workload]
    mark = state.mark()
    for member in unit:
        room = state.rooms[member.node]
        plan = room.open and _plan(
            state, room, workload, partial(_takes_back, room, member), member
        )
        if not plan:
            state.roll_back(mark)
            return False
        _displace(state, plan[0], workload)
        stage = Stage.RECALLED if member.stage is Stage.OFFLOADED else Stage.UNPAUSING
        move(state, member, stage, member.cause)
    return True


def _holds(room: Room, workload: Workload, free: Free) -> bool:
    return fits(free, room.node.hardware, workload.shape)


def _takes_back(room: Room, member: Allocation, free: Free) -> bool:
    hardware = room.node.hardware
    without = book(free, hardware, member, TERMS[member.stage].planned, -1)
    hold = IN_TRANSIT if member.stage is Stage.OFFLOADED else TERMS[Stage.RUNNING].now
    return not overdraws(free, book(without, hardware, member, hold))


def _plan(
    state: State,
    room: Room,
    workload: Workload,
    enough: Callable[[Free], bool],
    returning: Allocation | None = None,
) -> tuple[list[Victim], Free] | None:
    within_ns = workload.service.deadline if workload.is_service else NEVER
    ladders = [
        ladder(state, allocation, within_ns, may_pause=workload.is_service)
        for allocation in room.allocations.values()
        if allocation.stage not in LEAVING and _outranks(state, workload, allocation, returning)
    ]
    return cheapest(room, ladders, enough)


def _outranks(
    state: State, claimant: Workload, allocation: Allocation, returning: Allocation | None
) -> bool:
    other = state.workloads[allocation.workload]
    if other.spec.preemption == "never" or other.id == claimant.id:
        return False
    # Without this, small jobs would fill a parked gang's GPUs one by one and keep it out for good.
    moved_in = returning is not None and other.number > claimant.number and not other.is_service
    return rank_of(other) < rank_of(claimant) or (moved_in and rank_of(other) == rank_of(claimant))


def _displace(state: State, victims: Sequence[Victim], claimant: Workload) -> None:
    by_ns = state.now + claimant.service.deadline if claimant.is_service else NEVER
    for victim in victims:
        displace(state, victim, claimant.name, by_ns)
