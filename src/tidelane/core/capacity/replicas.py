"""Bringing a service's replicas to its plan, without dropping a request."""

from collections.abc import Collection, Iterator
from itertools import count

from tidelane.core.capacity.crowding import Crowding
from tidelane.core.capacity.outlook import Plan, Plans, can_sleep
from tidelane.core.capacity.roster import Roster
from tidelane.core.capacity.spreading import bare_domains, outposts
from tidelane.core.capacity.standby import rest, stock, wake
from tidelane.core.orders import stop
from tidelane.core.planning.claims import start
from tidelane.core.state.state import State
from tidelane.core.state.waiting import rank_of
from tidelane.model.records import Workload
from tidelane.model.states import LEAVING, Stage
from tidelane.model.units import counted


def scale_services(state: State) -> None:
    plans = state.part(Plans)
    services = [state.workloads[id_] for id_ in state.services]
    if len(services) > 1:
        services.sort(key=lambda service: (rank_of(service), -service.number), reverse=True)
    for service in services:
        plan = plans[service.id]
        before = plan.awake, plan.total
        plans.revised(service)
        hindered = plan.unmet and bool(state.changes or plan.roster.dozing.count)
        if hindered or plan.roster.changed or before != (plan.awake, plan.total):
            _scale(state, state.workloads[service.id], plan)
            plan.roster.changed = False
    if services and state.set_aside.groups:
        state.part(Crowding).clear()
    if len(plans.by_service) > len(services):
        plans.forget_ended()


def _scale(state: State, service: Workload, plan: Plan) -> None:
    roster, ranks = plan.roster, _free_ranks(state, service)
    spread = _spread(state, service, plan, ranks)
    if roster.awake.count < plan.awake:
        wake(state, roster, plan.awake - roster.awake.count)
    # One that is falling asleep will be awake again before a new one is ready.
    while roster.awake.count + _soon_asleep(state, roster) < plan.awake:
        if not _add_replica(state, service.id, ranks):
            break
    if missing := max(plan.awake - roster.awake.count - _soon_asleep(state, roster), 0):
        state.obstacles[service.id] = f"no room for {counted(missing, 'more replica')}"
    else:
        state.obstacles.pop(service.id, None)
    if roster.outgoing.count:
        _retire(state, service, plan, missing)
    elif not missing:
        _stock_standby(state, service, plan, ranks)
    if roster.awake.count > plan.awake:
        _rest_surplus(state, service, plan)
    plan.unmet = not spread or roster.awake.count != plan.awake or bool(roster.outgoing.count)


def _free_ranks(state: State, service: Workload) -> Iterator[int]:
    taken = {replica.rank for replica in state.members(service.id)}
    yield from (rank for rank in count() if rank not in taken)


def _add_replica(
    state: State, id_: str, ranks: Iterator[int], barred: Collection[str] = ()
) -> bool:
    service = state.workloads[id_]
    return not service.not_before_ns and start(state, service, [next(ranks)], barred)


def _soon_asleep(state: State, roster: Roster) -> int:
    since_ns = state.now - roster.start_ns
    return sum(r.since_ns > since_ns for r in roster.dozing.all()) if roster.dozing.count else 0


def _spread(state: State, service: Workload, plan: Plan, ranks: Iterator[int]) -> bool:
    """Returns whether every domain that should have a replica has one."""
    if not (bare := bare_domains(state, service, plan.roster, plan.awake)):
        return True
    for nodes in bare:
        if nodes in bare_domains(state, service, plan.roster, plan.awake):
            others = state.rooms.keys() - nodes
            if not wake(state, plan.roster, 1, others):
                _add_replica(state, service.id, ranks, others)
    return not bare_domains(state, service, plan.roster, plan.awake)


def _stock_standby(state: State, service: Workload, plan: Plan, ranks: Iterator[int]) -> None:
    roster = plan.roster
    short = roster.size < plan.total and plan.stocked_for != plan.total
    # A new standby counts as awake at first, and would send back one that has victims leaving.
    if short and not (service.not_before_ns or state.awaiting_room[service.id]):
        stock(state, service.id, roster, plan.total, ranks)
        plan.stocked_for = plan.total
    if (excess := min(roster.size - plan.total, roster.asleep.count)) > 0:
        for sleeper in sorted(roster.asleep.all(), key=lambda r: -r.rank)[:excess]:
            stop(state, sleeper, "no longer needed on standby")


def _rest_surplus(state: State, service: Workload, plan: Plan) -> None:
    kept, awake = outposts(state, service, plan.roster, plan.awake), plan.roster.awake
    # A replica that is on its way to a bare site must not yet cost another site a ready one.
    moving = sum(state.allocations[id_].stage is not Stage.RUNNING for id_ in kept)
    if can_sleep(service.service):
        # Nor must a new standby, which cannot sleep until it has started.
        new = (Stage.RESERVED, Stage.STARTING)
        moving = max(moving, sum(replica.stage in new for replica in awake.all()))
    if (surplus := awake.count - plan.awake - moving) > 0:
        rest(state, service, plan, surplus, kept)


def _retire(state: State, service: Workload, plan: Plan, missing: int) -> None:
    """Outgoing replicas serve until new ones are ready, unless it is their room that those need."""
    awake = plan.roster.awake.all()
    outgoing = sorted(plan.roster.outgoing.all(), key=lambda replica: replica.rank)
    ready = sum(replica.stage is Stage.RUNNING for replica in awake)
    serving = [r for r in outgoing if r.stage is Stage.RUNNING][: max(plan.awake - ready, 0)]
    on_their_way = len(awake) > ready or any(m.stage in LEAVING for m in state.members(service.id))
    blocked = missing and not service.not_before_ns and not on_their_way
    if blocked and serving and len(serving) == len(outgoing):
        serving.pop()
    for replica in outgoing:
        if replica not in serving:
            stop(state, replica, "replaced")
