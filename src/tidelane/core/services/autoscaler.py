"""Bringing a service's replicas to its plan, without dropping a request."""

from collections.abc import Collection, Iterator
from itertools import count

from tidelane.core.lifecycle.transitions import stop
from tidelane.core.scheduling.attempt import start
from tidelane.core.services.replica_index import ReplicaIndex
from tidelane.core.services.sleep import rest, stock, wake
from tidelane.core.services.spread import bare_domains, spread_minimum
from tidelane.core.services.targets import Target, can_sleep
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import priority_of
from tidelane.model.records import Workload
from tidelane.model.states import LEAVING, Stage
from tidelane.model.units import counted


def scale_services(state: ClusterState) -> None:
    plans = state.targets
    services = [state.workloads[id_] for id_ in state.services]
    if len(services) > 1:
        services.sort(key=lambda service: (priority_of(service), -service.number), reverse=True)
    for service in services:
        plan = plans[service.id]
        before = plan.awake, plan.total
        plans.revised(service)
        hindered = plan.unmet and bool(state.changes or plan.index.going_to_sleep.count)
        if hindered or plan.index.changed or before != (plan.awake, plan.total):
            _scale(state, state.workloads[service.id], plan)
            plan.index.changed = False
    if services and state.suspended.groups:
        state.crowding.clear()
    if len(plans.by_service) > len(services):
        plans.forget_ended()


def _scale(state: ClusterState, service: Workload, plan: Target) -> None:
    index, ranks = plan.index, _free_ranks(state, service)
    spread = _spread(state, service, plan, ranks)
    if index.awake.count < plan.awake:
        wake(state, index, plan.awake - index.awake.count)
    # One that is falling asleep will be awake again before a new one is ready.
    while index.awake.count + _soon_asleep(state, index) < plan.awake:
        if not _add_replica(state, service.id, ranks):
            break
    if missing := max(plan.awake - index.awake.count - _soon_asleep(state, index), 0):
        state.obstacles[service.id] = f"no room for {counted(missing, 'more replica')}"
    else:
        state.obstacles.pop(service.id, None)
    if index.outgoing.count:
        _retire(state, service, plan, missing)
    elif not missing:
        _stock_standby(state, service, plan, ranks)
    if index.awake.count > plan.awake:
        _rest_surplus(state, service, plan)
    plan.unmet = not spread or index.awake.count != plan.awake or bool(index.outgoing.count)


def _free_ranks(state: ClusterState, service: Workload) -> Iterator[int]:
    taken = {replica.rank for replica in state.members(service.id)}
    yield from (rank for rank in count() if rank not in taken)


def _add_replica(
    state: ClusterState, id_: str, ranks: Iterator[int], excluded: Collection[str] = ()
) -> bool:
    service = state.workloads[id_]
    return not service.not_before_ns and start(state, service, [next(ranks)], excluded)


def _soon_asleep(state: ClusterState, index: ReplicaIndex) -> int:
    since_ns = state.now - index.start_ns
    return (
        sum(r.since_ns > since_ns for r in index.going_to_sleep.all())
        if index.going_to_sleep.count
        else 0
    )


def _spread(state: ClusterState, service: Workload, plan: Target, ranks: Iterator[int]) -> bool:
    """Returns whether every domain that should have a replica has one."""
    if not (bare := bare_domains(state, service, plan.index, plan.awake)):
        return True
    for nodes in bare:
        if nodes in bare_domains(state, service, plan.index, plan.awake):
            others = state.node_infos.keys() - nodes
            if not wake(state, plan.index, 1, others):
                _add_replica(state, service.id, ranks, others)
    return not bare_domains(state, service, plan.index, plan.awake)


def _stock_standby(
    state: ClusterState, service: Workload, plan: Target, ranks: Iterator[int]
) -> None:
    index = plan.index
    short = index.size < plan.total and plan.stocked_for != plan.total
    # A new standby counts as awake at first, and would send back one that has victims leaving.
    if short and not (service.not_before_ns or state.nominated[service.id]):
        stock(state, service.id, index, plan.total, ranks)
        plan.stocked_for = plan.total
    if (excess := min(index.size - plan.total, index.asleep.count)) > 0:
        for sleeper in sorted(index.asleep.all(), key=lambda r: -r.rank)[:excess]:
            stop(state, sleeper, "no longer needed on standby")


def _rest_surplus(state: ClusterState, service: Workload, plan: Target) -> None:
    kept, awake = spread_minimum(state, service, plan.index, plan.awake), plan.index.awake
    # A replica that is on its way to a bare site must not yet cost another site a ready one.
    moving = sum(state.allocations[id_].stage is not Stage.RUNNING for id_ in kept)
    if can_sleep(service.service):
        # Nor must a new standby, which cannot sleep until it has started.
        new = (Stage.NOMINATED, Stage.STARTING)
        moving = max(moving, sum(replica.stage in new for replica in awake.all()))
    if (surplus := awake.count - plan.awake - moving) > 0:
        rest(state, service, plan, surplus, kept)


def _retire(state: ClusterState, service: Workload, plan: Target, missing: int) -> None:
    """Outgoing replicas serve until new ones are ready, unless it is their room that those need."""
    awake = plan.index.awake.all()
    outgoing = sorted(plan.index.outgoing.all(), key=lambda replica: replica.rank)
    ready = sum(replica.stage is Stage.RUNNING for replica in awake)
    serving = [r for r in outgoing if r.stage is Stage.RUNNING][: max(plan.awake - ready, 0)]
    on_their_way = len(awake) > ready or any(m.stage in LEAVING for m in state.members(service.id))
    blocked = missing and not service.not_before_ns and not on_their_way
    if blocked and serving and len(serving) == len(outgoing):
        serving.pop()
    for replica in outgoing:
        if replica not in serving:
            stop(state, replica, "replaced")
