"""Getting room for a workload: free room if there is any, else from those that it may displace."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from tidelane.core.fleet.weighing import rather_rents
from tidelane.core.orders import Seat, allocate, move
from tidelane.core.placement.search import find_seats, suits
from tidelane.core.planning.earmarks import Earmarks
from tidelane.core.planning.preemption import (
    Plan,
    displace_for,
    make_room,
    plan_on,
    settle_quota,
)
from tidelane.core.planning.rights import Returning, Rights
from tidelane.core.planning.victims import price
from tidelane.core.quota.allowance import embargo_on
from tidelane.core.state.free import Free, book, overdraws, take
from tidelane.core.state.room import Room
from tidelane.core.state.state import State
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape
from tidelane.model.states import EVERYTHING, IN_TRANSIT, TERMS, Stage


def start(
    state: State, workload: Workload, ranks: Sequence[int], barred: Collection[str] = ()
) -> bool:
    """Seat these members of a gang, or this one replica. Nothing changes unless all fit."""
    if embargo_on(state, workload) or state.part(Earmarks).against(workload):
        return False
    if seats := find_seats(state, workload, len(ranks), barred):
        allocate(state, workload, ranks, seats, Stage.STARTING)
        return True
    return start_by(Rights(state, workload), ranks, barred)


def start_by(rights: Rights, ranks: Sequence[int], barred: Collection[str] = ()) -> bool:
    state, workload, mark = rights.state, rights.claimant, rights.state.mark()
    outcome = make_room(rights, len(ranks), barred)
    if outcome is None or rather_rents(state, workload, price(outcome.victims)[1]):
        state.roll_back(mark)
        return False
    allocate(state, workload, ranks, outcome.seats, Stage.RESERVED)
    return True


def start_in(state: State, workload: Workload, ranks: Sequence[int], seats: Sequence[Seat]) -> bool:
    """Start on these very devices."""
    rights, plans = Rights(state, workload), []
    for seat in seats:
        room = state.rooms.get(seat.node)
        if room is None or not suits(state, room, workload):
            return False
        plans.append(_plan_for(rights, room, seat, partial(_holds, room, workload.shape, seat)))
    if embargo_on(state, workload) or not _open_up(rights, seats, plans):
        return False
    allocate(state, workload, ranks, seats, Stage.RESERVED)
    return True


def recall(state: State, unit: Sequence[Allocation]) -> bool:
    """Bring a paused or offloaded gang or replica back onto its own devices."""
    workload = state.workloads[unit[0].workload]
    rights = Rights(state, workload) if workload.is_service else Returning(state, workload)
    seats, plans = [], []
    for member in unit:
        room = state.rooms[member.node]
        seats.append(Seat(member.node, member.devices))
        plans.append(_plan_for(rights, room, seats[-1], partial(_takes_back, room, member)))
        if plans[-1] is None:
            return False
    if not _open_up(rights, seats, plans):
        return False
    for member in unit:
        stage = Stage.RECALLED if member.stage is Stage.OFFLOADED else Stage.UNPAUSING
        move(state, member, stage, member.cause)
    return True


def _plan_for(rights: Rights, room: Room, seat: Seat, holds: Callable[[Free], bool]) -> Plan | None:
    if not room.open:
        return None
    others = room.allocations.values()
    in_the_way = [a for a in others if any(index in seat.devices for index in a.devices)]
    plan, shape = plan_on(rights, room, holds, in_the_way), rights.claimant.shape
    if plan is None and rights.claimant.is_service and (shape.cpu_milli or shape.memory_mib):
        return plan_on(rights, room, holds, others)
    return plan


def _open_up(rights: Rights, seats: Sequence[Seat], plans: Sequence[Plan | None]) -> bool:
    mark = rights.state.mark()
    victims = [victim for plan in plans if plan for victim in plan.victims]
    if all(plans) and not rights.overreaches(victims):
        displace_for(rights, victims)
        if settle_quota(rights, seats) is not None:
            return True
    rights.state.roll_back(mark)
    return False


def _holds(room: Room, shape: Shape, seat: Seat, free: Free) -> bool:
    hardware = room.node.hardware
    if max(seat.devices, default=-1) >= len(hardware.devices):
        return False
    return not overdraws(free, take(free, hardware, shape, seat.devices))


def _takes_back(room: Room, member: Allocation, free: Free) -> bool:
    hardware = room.node.hardware
    without = book(free, hardware, member, TERMS[member.stage].planned, -1)
    hold = IN_TRANSIT if member.stage is Stage.OFFLOADED else EVERYTHING
    return not overdraws(free, book(without, hardware, member, hold))
