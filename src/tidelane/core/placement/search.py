"""Seats for a gang or a replica in room that is free."""

from tidelane.core.orders import Seat
from tidelane.core.state.free import Free, fits, usable_devices
from tidelane.core.state.room import Room
from tidelane.core.state.state import State
from tidelane.model.records import Workload
from tidelane.model.shape import Shape


def suits(state: State, room: Room, workload: Workload) -> bool:
    """Whether the workload may run on the node at all, whatever is free there."""
    if not room.open or any(room.labels.get(k) != v for k, v in workload.shape.selector):
        return False
    if workload.start_on and not workload.attempt and not state.members(workload.id):
        return room.node.id == workload.start_on
    limit_ns = None if workload.is_service else workload.job.max_duration
    return state.now + (limit_ns or 0) < room.node.expires_ns


def seat_in(room: Room, free: Free, shape: Shape) -> Seat:
    usable = usable_devices(free, room.node.hardware, shape)
    usable.sort(key=lambda index: free.cards[index].unclaimed_mib)
    return Seat(room.node.id, tuple(sorted(usable[: shape.gpus])))


def find_seats(state: State, workload: Workload, count: int, barred: set[str]) -> list[Seat]:
    """Up to `count` seats on distinct nodes, tightest fit first."""
    rooms = [
        room
        for name, room in state.rooms.items()
        if name not in barred
        and suits(state, room, workload)
        and fits(room.free, room.node.hardware, workload.shape)
    ]
    rooms.sort(key=lambda room: (sum(card.job_milli for card in room.free.cards), room.node.id))
    return [seat_in(room, room.free, workload.shape) for room in rooms[:count]]
