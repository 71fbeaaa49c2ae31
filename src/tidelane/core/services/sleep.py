"""Which replicas wake and which sleep, so that the fewest GPUs stand idle around them.

A replica that wakes under a job takes all that job's GPUs from it. So the next to wake are those
whose cards are free already, then those under the smallest job. Large jobs are disturbed last,
wherever they were placed.
"""

from collections.abc import Container, Iterable, Iterator
from operator import attrgetter

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.transitions import evict, may_offload, transition
from tidelane.core.placement.feasibility import suits
from tidelane.core.preemption.claim import Claim
from tidelane.core.preemption.cost import SLIGHTEST_NS, estimated_cost_ns, loses_work
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.replica_index import ReplicaIndex
from tidelane.core.services.spread import Spread
from tidelane.core.services.targets import Target, can_sleep, claim_for_replica
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.resources import Placement, accepts, grant_mib, need
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STAGE_RESOURCES, SUSPENDED, Stage
from tidelane.model.units import format_size

_UNCLAIMED = attrgetter("unclaimed_mib")


def wake(
    scheduler: Scheduler,
    service: Workload,
    index: ReplicaIndex,
    count: int,
    excluded: Container[str] = (),
) -> int:
    """Returns how many are on their way."""
    state, woken, refused = scheduler.state, 0, set[str]()
    while woken < count and (sleepers := _next_to_wake(state, index, excluded, refused)):
        for sleeper in sleepers[: count - woken]:
            claim = claim_for_replica(service, index).to_resume(state.gang(sleeper))
            if scheduler.try_schedule(claim).blocked:
                refused.add(sleeper.id)
            else:
                woken += 1
    return woken


def start_sleepers(scheduler: Scheduler, spread: Spread, service: Workload, target: Target) -> None:
    """Start replicas that are to sleep, each on cards of its own, where no work is lost by it."""
    state = scheduler.state
    options = sorted(
        option
        for info in state.node_infos.values()
        if suits(state, info, service)
        for option in _places_to_sleep(state, info, service)
    )
    gangs = list(_in_gangs(state, service, [placement for *_, placement in options]))
    for gang in spread.evenly(service, target.index, gangs):
        if target.index.size >= target.total:
            return
        claim = Claim(state.workloads[service.id], len(gang), placements=gang, essential=False)
        scheduler.try_schedule(claim)


def put_to_rest(
    state: ClusterState, service: Workload, target: Target, count: int, kept: Container[str]
) -> None:
    """Empty the nodes with the fewest replicas first, so that whole nodes go back to jobs."""
    awake, sleeps = target.index.awake.on, can_sleep(service.service)
    for name in sorted(awake, key=lambda name: (len(awake[name]), name)):
        replicas = [replica for replica in awake[name].values() if replica.id not in kept]
        replicas.sort(key=lambda replica: (replica.stage is Stage.RUNNING, -replica.rank))
        if sleeps:
            replicas = _worth_resting(state, state.node_infos[name], replicas, count)
        for replica in replicas[:count]:
            _rest(state, replica, target, sleeps)
            count -= 1
        if not count:
            return


def _places_to_sleep(
    state: ClusterState, info: NodeInfo, service: Workload
) -> Iterator[tuple[bool, int, Placement]]:
    """Each with whether the node is new to the service, and what it would cost the work there."""
    shape, present = service.shape, info.allocations.values()
    own = {index for each in present if each.workload == service.id for index in each.devices}
    lossy = {i for each in present if _computes(each) and loses_work(each) for i in each.devices}
    costs = _costs_by_card(state, info)
    cards = sorted(
        (costs.get(index, 0), index)
        for index, device in enumerate(info.node.hardware.devices)
        if index not in own and index not in lossy and accepts(shape.models, device.model)
    )
    for last in range(shape.gpus, len(cards) + 1, shape.gpus):
        devices = tuple(sorted(index for _, index in cards[last - shape.gpus : last]))
        yield not own, cards[last - 1][0], Placement(info.node.id, devices)


def _in_gangs(
    state: ClusterState, service: Workload, placements: list[Placement]
) -> Iterator[list[Placement]]:
    """Each placement joins the first gang of its domain that does not have its node yet."""
    size, within = service.spec.nodes.min, service.spec.within
    forming: dict[str | None, list[list[Placement]]] = {}
    for placement in placements:
        domain = state.node_infos[placement.node].labels.get(within) if within else ""
        gangs = forming.setdefault(domain, [])
        gang = next((g for g in gangs if all(each.node != placement.node for each in g)), None)
        if gang is None:
            gangs.append(gang := [])
        gang.append(placement)
        if len(gang) == size and domain is not None:
            gangs.remove(gang)
            yield gang


def _rest(state: ClusterState, replica: Allocation, target: Target, sleeps: bool) -> None:
    gang = state.gang(replica)
    if not sleeps or target.index.size > target.total:
        evict(state, replica, "demand fell")
    elif replica.stage is Stage.RESTORE_PENDING:
        withdraw(state, replica)
    elif may_offload(state, gang):
        for member in gang:
            transition(state, member, Stage.OFFLOADING, "on standby")
    elif replica.stage is Stage.RUNNING:
        unable = next((member for member in gang if not may_offload(state, [member])), replica)
        evict(state, replica, f"demand fell, and it could not sleep: {_why_awake(state, unable)}")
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
    best, best_cost_ns = list[Allocation](), 0
    for info, sleepers in fullest_first(asleep):
        costs = _costs_by_card(state, info)
        cost_ns = min([costs.get(sleeper.devices[0], 0) for sleeper in sleepers])
        if not best or cost_ns < best_cost_ns:
            best = [each for each in sleepers if costs.get(each.devices[0], 0) == cost_ns]
            best_cost_ns = cost_ns
            if cost_ns <= SLIGHTEST_NS:
                break
    return best


def _with_idle_cards(state: ClusterState, names: Iterable[str]) -> Iterator[str]:
    return (
        name for name in names if max(map(_UNCLAIMED, state.node_infos[name].planned.cards)) > 0
    )


def _is_free(info: NodeInfo, sleeper: Allocation) -> bool:
    card = info.planned.cards[index := sleeper.devices[0]]
    wanted = need(sleeper.shape, info.node.hardware.devices[index].memory_mib)
    return card.replica_milli >= wanted.replica_milli and card.unclaimed_mib >= wanted.unclaimed_mib


def _costs_by_card(state: ClusterState, info: NodeInfo) -> dict[int, int]:
    costs: dict[int, int] = {}
    for other in info.allocations.values():
        if _computes(other):
            costs |= dict.fromkeys(other.devices, estimated_cost_ns(state, other))
    return costs


def _computes(allocation: Allocation) -> bool:
    return STAGE_RESOURCES[allocation.stage].planned.compute
