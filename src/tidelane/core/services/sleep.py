"""Which replicas wake and which sleep, so that the fewest GPUs stand idle around them.

A replica that wakes under a job takes all that job's GPUs from it. So the next to wake are those
whose cards are free already, then those under the smallest job. Large jobs are disturbed last,
wherever they were placed.
"""

from collections.abc import Container, Iterable, Iterator
from operator import attrgetter

from tidelane.core.lifecycle.transitions import Placement, may_offload, stop, transition
from tidelane.core.placement.search import suits
from tidelane.core.scheduling.attempt import recall, start_in
from tidelane.core.services.replica_index import ReplicaIndex
from tidelane.core.services.spread import evenly
from tidelane.core.services.targets import Target, can_sleep
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import accepts, grant_mib, need
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STAGE_RESOURCES, SUSPENDED, Stage
from tidelane.model.units import format_size

Harm = tuple[bool, int]
"""Whether work would be lost, and how many GPUs would stop."""
HARMLESS: Harm = (False, 0)
SLIGHTEST: Harm = (False, 1)
_UNCLAIMED = attrgetter("unclaimed_mib")


def wake(
    state: ClusterState, index: ReplicaIndex, count: int, excluded: Container[str] = ()
) -> int:
    """Returns how many are on their way."""
    woken, refused = 0, set[str]()
    while woken < count and (sleepers := _next_to_wake(state, index, excluded, refused)):
        for sleeper in sleepers[: count - woken]:
            if recall(state, [sleeper]):
                woken += 1
            else:
                refused.add(sleeper.id)
    return woken


def stock(
    state: ClusterState, service: str, index: ReplicaIndex, total: int, ranks: Iterator[int]
) -> None:
    """Start replicas that are to sleep, each on cards of its own, where no work is lost by it."""
    workload, options = state.workloads[service], []
    shape = workload.shape
    for name, info in state.node_infos.items():
        if suits(state, info, workload):
            taken = {
                i for a in info.allocations.values() if a.workload == service for i in a.devices
            }
            harms = _harms(info)
            cards = sorted(
                (harm, index)
                for index, device in enumerate(info.node.hardware.devices)
                if index not in taken and accepts(shape.models, device.model)
                if not (harm := harms.get(index, HARMLESS))[0]
            )
            for last in range(shape.gpus, len(cards) + 1, shape.gpus):
                devices = tuple(sorted(index for _, index in cards[last - shape.gpus : last]))
                options.append((not taken, cards[last - 1][0], Placement(name, devices)))
    rank = next(ranks)
    for placement in evenly(
        state, workload, index, [placement for *_, placement in sorted(options)]
    ):
        if index.size >= total:
            return
        if start_in(state, state.workloads[service], [rank], [placement]):
            rank = next(ranks)


def rest(
    state: ClusterState, service: Workload, plan: Target, count: int, kept: Container[str]
) -> None:
    """Empty the nodes with the fewest replicas first, so that whole nodes go back to jobs."""
    awake, sleeps = plan.index.awake.on, can_sleep(service.service)
    for name in sorted(awake, key=lambda name: (len(awake[name]), name)):
        replicas = [replica for replica in awake[name].values() if replica.id not in kept]
        replicas.sort(key=_last_first)
        if sleeps:
            replicas = _worth_resting(state, state.node_infos[name], replicas, count)
        for replica in replicas[:count]:
            _rest(state, replica, plan, sleeps)
            count -= 1
        if not count:
            return


def _last_first(replica: Allocation) -> tuple[bool, int]:
    return replica.stage is Stage.RUNNING, -replica.rank


def _rest(state: ClusterState, replica: Allocation, plan: Target, sleeps: bool) -> None:
    if not sleeps or plan.index.size > plan.total:
        stop(state, replica, "demand fell")
    elif replica.stage is Stage.RESTORE_PENDING:
        transition(state, replica, Stage.OFFLOADED, replica.cause)
    elif may_offload(state, [replica]):
        transition(state, replica, Stage.OFFLOADING, "on standby")
    elif replica.stage is Stage.RUNNING:
        stop(state, replica, f"demand fell, and it could not sleep: {_why_awake(state, replica)}")
        plan.standby_limit = plan.total = plan.index.size


def _why_awake(state: ClusterState, replica: Allocation) -> str:
    if not replica.can_offload:
        return replica.obstacle or "it has no state that its node can offload"
    info = state.node_infos[replica.node]
    if info.node.silent:
        return f"its node {replica.node} is silent"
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
    parked = [
        other
        for other in info.allocations.values()
        if other.stage in SUSPENDED and other.workload not in state.services
    ]
    by_card = {index: replica for replica in replicas for index in replica.devices}
    in_the_way = [
        {by_card[i].id: by_card[i] for i in job.devices if i in by_card} for job in parked
    ]
    if freeing := [each for each in in_the_way if 0 < len(each) <= count]:
        return list(
            {id_: r for each in sorted(freeing, key=len) for id_, r in each.items()}.values()
        )
    smallest = min((request.shape.gpus for request in state.pending.lines), default=None)
    if smallest is None:
        return [] if parked else replicas
    free = sum(card.job_milli > 0 and card.replica_milli > 0 for card in info.planned.cards)
    return replicas if smallest <= free + count * len(replicas[0].devices) else []


def _next_to_wake(
    state: ClusterState, index: ReplicaIndex, excluded: Container[str], refused: set[str]
) -> list[Allocation]:
    """Sleepers on one node, to be woken in this order."""
    awake, asleep = index.awake.on, index.asleep.on

    def fullest_first(names: Iterable[str]) -> Iterator[tuple[NodeInfo, list[Allocation]]]:
        for name in sorted(names, key=lambda name: (-len(awake.get(name, ())), name)):
            sleepers = [each for each in asleep[name].values() if each.id not in refused]
            if sleepers and name not in excluded and state.node_infos[name].open:
                yield state.node_infos[name], sleepers

    for names in (awake.keys() & asleep.keys(), _with_idle_cards(state, asleep)):
        for info, sleepers in fullest_first(names):
            if unhindered := [sleeper for sleeper in sleepers if _is_free(info, sleeper)]:
                return unhindered
    least: tuple[Harm, list[Allocation]] | None = None
    for info, sleepers in fullest_first(asleep):
        harms = _harms(info)
        harm = min([harms.get(sleeper.devices[0], HARMLESS) for sleeper in sleepers])
        if least is None or harm < least[0]:
            least = harm, [s for s in sleepers if harms.get(s.devices[0], HARMLESS) == harm]
            if harm <= SLIGHTEST:
                break
    return least[1] if least else []


def _with_idle_cards(state: ClusterState, names: Iterable[str]) -> Iterator[str]:
    return (
        name for name in names if max(map(_UNCLAIMED, state.node_infos[name].planned.cards)) > 0
    )


def _is_free(info: NodeInfo, sleeper: Allocation) -> bool:
    card = info.planned.cards[index := sleeper.devices[0]]
    wanted = need(sleeper.shape, info.node.hardware.devices[index].memory_mib)
    return card.replica_milli >= wanted.replica_milli and card.unclaimed_mib >= wanted.unclaimed_mib


def _harms(info: NodeInfo) -> dict[int, Harm]:
    """What taking each busy card would do."""
    harms: dict[int, Harm] = {}
    for other in info.allocations.values():
        if other.stage is not Stage.OFFLOADED and STAGE_RESOURCES[other.stage].planned.compute:
            loses = other.stage is not Stage.RUNNING or not other.can_offload
            harms |= dict.fromkeys(other.devices, (loses, other.size * len(other.devices)))
    return harms
