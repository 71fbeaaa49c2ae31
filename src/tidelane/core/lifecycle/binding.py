"""A nominated gang starts, all at once, when its victims have been seen to leave."""

from collections import Counter

from tidelane.core.lifecycle.transitions import record_event, transition
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.queues import QuotaAccount
from tidelane.core.state.resources import book, overdraws
from tidelane.model.changes import EventReason
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import NOMINATED, STAGE_RESOURCES, Stage

_NEXT = {
    Stage.NOMINATED: Stage.STARTING,
    Stage.RESTORE_PENDING: Stage.RESTORING,
    Stage.UNPAUSE_PENDING: Stage.RUNNING,
}
_BACK = {Stage.RESTORE_PENDING: Stage.OFFLOADED, Stage.UNPAUSE_PENDING: Stage.PAUSED}


def bind_nominated(state: ClusterState) -> None:
    for id_ in [id_ for group in state.nominated.groups.values() for id_ in group]:
        allocation = state.allocations.get(id_)
        if allocation is None or allocation.stage not in NOMINATED:
            continue
        gang = state.gang(allocation)
        waiting = [member for member in gang if member.stage in NOMINATED]
        quota = Counter[QuotaAccount]()
        for member in waiting:
            quota.update(dict(state.queues.charge_of(member).limited))
        if all(account.now + amount <= account.limit for account, amount in quota.items()) and all(
            _is_free(state.node_infos[member.node], member) for member in waiting
        ):
            bound = [transition(state, member, _NEXT[member.stage]) for member in waiting]
            started = EventReason.STARTED if gang == waiting else EventReason.RESIZED
            is_new = allocation.stage is Stage.NOMINATED
            record_event(state, bound[0], started if is_new else EventReason.RESUMED)
        elif any(account.planned > account.limit for account in quota) or any(
            _will_not_be_free(state.node_infos[member.node], member) for member in waiting
        ):
            withdraw(state, allocation)


def withdraw(state: ClusterState, allocation: Allocation) -> None:
    """Take back a nomination, so that its workload is scheduled anew."""
    for member in state.gang(allocation):
        if member.stage is Stage.NOMINATED:
            state.drop(member)
        elif member.stage in _BACK:
            transition(state, member, _BACK[member.stage], member.cause)


def withdraw_nominations(state: ClusterState, job: Workload) -> None:
    for member in state.members(job.id):
        if member.stage in NOMINATED and member.id in state.allocations:
            withdraw(state, member)


def _is_free(info: NodeInfo, allocation: Allocation) -> bool:
    now, planned, _ = STAGE_RESOURCES[allocation.stage]
    return info.can_change(allocation, now, planned, info.now)


def _will_not_be_free(info: NodeInfo, allocation: Allocation) -> bool:
    """True when a victim is stuck, a device has failed or a foreign process has moved in."""
    hardware, held = info.node.hardware, STAGE_RESOURCES[allocation.stage]
    without = book(info.planned, hardware, allocation, held.planned, -1)
    return overdraws(book(without, hardware, allocation, held.now), info.planned)
