"""Which replicas go to sleep or stop, so that whole nodes go back to jobs."""

from collections.abc import Container, Mapping

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.transitions import evict, may_offload, transition
from tidelane.core.services.standby import make_room_to_sleep
from tidelane.core.services.targets import Target, can_sleep
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import grant_mib
from tidelane.model.hosting import is_adopted
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import SUSPENDED, Stage
from tidelane.model.units import format_size


def put_to_rest(
    state: ClusterState,
    targets: Mapping[str, Target],
    service: Workload,
    count: int,
    kept: Container[str],
    keep_warm: bool,
) -> None:
    """Empty the nodes with the fewest replicas first."""
    awake, sleeps = targets[service.id].index.awake.on, can_sleep(service.service)
    for name in sorted(awake, key=lambda name: (len(awake[name]), name)):
        replicas = [replica for replica in awake[name].values() if replica.id not in kept]
        replicas.sort(key=lambda replica: (replica.stage is Stage.RUNNING, -replica.rank))
        if sleeps and keep_warm:
            replicas = _worth_resting(state, state.node_infos[name], replicas, count)
        for replica in replicas[:count]:
            _rest(state, targets, replica, "demand fell")
            count -= 1
        if not count:
            return


def finish_moves(state: ClusterState, targets: Mapping[str, Target], service: Workload) -> None:
    """Rest each replica whose successor is ready, and forget moves that have come to nothing."""
    target = targets[service.id]
    awake = {replica.id: replica for replica in target.index.awake.all()}
    for old, new in list(target.moves.items()):
        if old not in awake or new not in awake or target.index.awake.count <= target.updated:
            del target.moves[old]
        elif awake[new].stage is Stage.RUNNING:
            _rest(state, targets, awake[old], "moved to another GPU")
            if state.allocations[old] is not awake[old]:
                del target.moves[old]


def _rest(
    state: ClusterState, targets: Mapping[str, Target], replica: Allocation, why: str
) -> None:
    gang, target = state.gang(replica), targets[replica.workload]
    spec = state.workloads[replica.workload].service
    if not can_sleep(spec) or target.index.size > target.total:
        evict(state, replica, why)
    elif replica.stage is Stage.RESTORE_PENDING:
        withdraw(state, replica)
    elif replica.stage is Stage.RUNNING:
        room_is_coming = make_room_to_sleep(state, targets, gang)
        if may_offload(state, gang):
            for member in gang:
                transition(state, member, Stage.OFFLOADING, "on standby")
        elif not (room_is_coming or is_adopted(spec)):
            unable = next((member for member in gang if not may_offload(state, [member])), replica)
            evict(state, replica, f"{why}, and it could not sleep: {_why_awake(state, unable)}")
            target.standby_limit = target.total = target.index.size


def _why_awake(state: ClusterState, replica: Allocation) -> str:
    if not replica.can_offload:
        return replica.obstacle or "it has no state that its node can offload"
    info = state.node_infos[replica.node]
    if info.node.silent:
        return f"its node {replica.node} is not responding"
    card_mib = info.node.hardware.devices[replica.devices[0]].memory_mib
    needed_mib = replica.state_mib or grant_mib(replica.shape, card_mib) * len(replica.devices)
    free_mib = max(min(info.now.memory_mib, info.planned.memory_mib) + replica.pinned_mib, 0)
    if needed_mib > free_mib:
        needed, free = format_size(needed_mib), format_size(free_mib)
        return f"it needs {needed} of host memory, and {replica.node} has {free} free"
    return "its GPU has no room for what another sleeper would leave on it"


def _worth_resting(
    state: ClusterState, info: NodeInfo, replicas: list[Allocation], count: int
) -> list[Allocation]:
    """While every job that wants room is too large for what they would free, they stay warm."""
    if len(replicas) <= count:
        return replicas
    suspended = [
        other
        for other in info.allocations.values()
        if other.stage in SUSPENDED and other.workload not in state.services
    ]
    by_card = {index: replica for replica in replicas for index in replica.devices}
    in_the_way = [
        {by_card[i].id: by_card[i] for i in job.devices if i in by_card} for job in suspended
    ]
    if freeing := [each for each in in_the_way if 0 < len(each) <= count]:
        return list(
            {id_: r for each in sorted(freeing, key=len) for id_, r in each.items()}.values()
        )
    smallest = min((key.shape.gpus for key in state.pending.classes), default=None)
    if smallest is None:
        return [] if suspended else replicas
    free = sum(card.job_milli > 0 and card.replica_milli > 0 for card in info.planned.cards)
    return replicas if smallest <= free + count * len(replicas[0].devices) else []
