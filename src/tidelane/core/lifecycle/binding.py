"""Room that was promised is taken up when it has really been left, by a whole gang at once."""

from collections import Counter

from tidelane.core.lifecycle.transitions import gang_of, record_event, transition
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.queues import QuotaAccount, gpus_of
from tidelane.core.state.resources import Free, book, overdraws
from tidelane.model.changes import EventReason
from tidelane.model.records import Allocation
from tidelane.model.states import NOMINATED, STAGE_RESOURCES, Stage

_NEXT = {
    Stage.NOMINATED: Stage.STARTING,
    Stage.RESTORE_PENDING: Stage.RESTORING,
    Stage.UNPAUSE_PENDING: Stage.RUNNING,
}
_BACK = {Stage.RESTORE_PENDING: Stage.OFFLOADED, Stage.UNPAUSE_PENDING: Stage.PAUSED}


def bind_nominated(state: ClusterState) -> None:
    if not state.nominated.groups:
        return
    for id_ in [id_ for group in state.nominated.groups.values() for id_ in group]:
        allocation = state.allocations.get(id_)
        if allocation is None or allocation.stage not in NOMINATED:
            continue
        unit = gang_of(state, allocation)
        promised = [member for member in unit if member.stage in NOMINATED]
        there = all(_room_is_there(state.node_infos[member.node], member) for member in promised)
        if there and _quota_is_there(state, promised):
            moved = [transition(state, member, _NEXT[member.stage]) for member in promised]
            if allocation.stage is not Stage.NOMINATED:
                record_event(state, moved[0], EventReason.RESUMED)
            else:
                record_event(
                    state,
                    moved[0],
                    EventReason.STARTED if unit == promised else EventReason.RESIZED,
                )
        elif _quota_will_not_come(state, promised) or any(
            _room_will_not_come(state.node_infos[member.node], member) for member in promised
        ):
            withdraw(state, allocation)


def withdraw(state: ClusterState, allocation: Allocation) -> None:
    """Take back a promise, so that its workload is planned anew."""
    for member in gang_of(state, allocation):
        if member.stage is Stage.NOMINATED:
            state.drop(member)
        elif member.stage in _BACK:
            transition(state, member, _BACK[member.stage], member.cause)


def _with_return(free: Free, info: NodeInfo, allocation: Allocation) -> Free:
    """What is left when the allocation has taken up the room that it was promised."""
    hardware, terms = info.node.hardware, STAGE_RESOURCES[allocation.stage]
    return book(
        book(free, hardware, allocation, terms.now, -1), hardware, allocation, terms.planned
    )


def _room_is_there(info: NodeInfo, allocation: Allocation) -> bool:
    return not overdraws(info.now, _with_return(info.now, info, allocation))


def _room_will_not_come(info: NodeInfo, allocation: Allocation) -> bool:
    """True when a victim is stuck, a device has failed or a foreign process has moved in."""
    hardware, terms = info.node.hardware, STAGE_RESOURCES[allocation.stage]
    without = book(info.planned, hardware, allocation, terms.planned, -1)
    return overdraws(book(without, hardware, allocation, terms.now), info.planned)


def _limited(state: ClusterState, promised: list[Allocation]) -> Counter[QuotaAccount]:
    """What the members will take of each account that has a limit."""
    queue = state.queues[state.workloads[promised[0].workload].spec.queue]
    needs: Counter[QuotaAccount] = Counter()
    for model, milli in (gpus_of(state, member) for member in promised if queue.limited):
        needs.update({account: milli for account in queue.charged_for(model) if milli})
    return needs


def _quota_is_there(state: ClusterState, promised: list[Allocation]) -> bool:
    return all(a.now + milli <= a.limit for a, milli in _limited(state, promised).items())


def _quota_will_not_come(state: ClusterState, promised: list[Allocation]) -> bool:
    return any(account.planned > account.limit for account in _limited(state, promised))
