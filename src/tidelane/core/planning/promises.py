"""Room that was promised is taken up when it has really been left, by a whole gang at once."""

from collections import Counter

from tidelane.core.orders import announce, move, unit_of
from tidelane.core.quota.queues import Account, Queues, gpus_of
from tidelane.core.state.free import Free, book, overdraws
from tidelane.core.state.room import Room
from tidelane.core.state.state import State
from tidelane.model.changes import Happening
from tidelane.model.records import Allocation
from tidelane.model.states import AWAITING_ROOM, TERMS, Stage

_NEXT = {
    Stage.RESERVED: Stage.STARTING,
    Stage.RECALLED: Stage.RESTORING,
    Stage.UNPAUSING: Stage.RUNNING,
}
_BACK = {Stage.RECALLED: Stage.OFFLOADED, Stage.UNPAUSING: Stage.PAUSED}


def keep_promises(state: State) -> None:
    if not state.awaiting_room.groups:
        return
    for id_ in [id_ for group in state.awaiting_room.groups.values() for id_ in group]:
        allocation = state.allocations.get(id_)
        if allocation is None or allocation.stage not in AWAITING_ROOM:
            continue
        unit = unit_of(state, allocation)
        promised = [member for member in unit if member.stage in AWAITING_ROOM]
        there = all(_room_is_there(state.rooms[member.node], member) for member in promised)
        if there and _quota_is_there(state, promised):
            moved = [move(state, member, _NEXT[member.stage]) for member in promised]
            if allocation.stage is not Stage.RESERVED:
                announce(state, moved[0], Happening.RESUMED)
            else:
                announce(
                    state, moved[0], Happening.STARTED if unit == promised else Happening.RESIZED
                )
        elif _quota_will_not_come(state, promised) or any(
            _room_will_not_come(state.rooms[member.node], member) for member in promised
        ):
            withdraw(state, allocation)


def withdraw(state: State, allocation: Allocation) -> None:
    """Take back a promise, so that its workload is planned anew."""
    for member in unit_of(state, allocation):
        if member.stage is Stage.RESERVED:
            state.drop(member)
        elif member.stage in _BACK:
            move(state, member, _BACK[member.stage], member.cause)


def _with_return(free: Free, room: Room, allocation: Allocation) -> Free:
    """What is left when the allocation has taken up the room that it was promised."""
    hardware, terms = room.node.hardware, TERMS[allocation.stage]
    return book(
        book(free, hardware, allocation, terms.now, -1), hardware, allocation, terms.planned
    )


def _room_is_there(room: Room, allocation: Allocation) -> bool:
    return not overdraws(room.now, _with_return(room.now, room, allocation))


def _room_will_not_come(room: Room, allocation: Allocation) -> bool:
    """True when a victim is stuck, a device has failed or a foreign process has moved in."""
    hardware, terms = room.node.hardware, TERMS[allocation.stage]
    without = book(room.planned, hardware, allocation, terms.planned, -1)
    return overdraws(book(without, hardware, allocation, terms.now), room.planned)


def _limited(state: State, promised: list[Allocation]) -> Counter[Account]:
    """What the members will take of each account that has a limit."""
    queue = state.part(Queues)[state.workloads[promised[0].workload].spec.queue]
    needs: Counter[Account] = Counter()
    for model, milli in (gpus_of(state, member) for member in promised if queue.limited):
        needs.update({account: milli for account in queue.charged_for(model) if milli})
    return needs


def _quota_is_there(state: State, promised: list[Allocation]) -> bool:
    return all(a.now + milli <= a.limit for a, milli in _limited(state, promised).items())


def _quota_will_not_come(state: State, promised: list[Allocation]) -> bool:
    return any(account.planned > account.limit for account in _limited(state, promised))
