"""Bringing a service's replicas to the count that it wants, without dropping a request."""

from itertools import count

from tidelane.core.capacity.demand import Demands
from tidelane.core.orders import stop
from tidelane.core.planning.claims import recall, start
from tidelane.core.state.state import State
from tidelane.core.state.waiting import rank_of
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, TERMS, Stage
from tidelane.model.units import counted


def scale_services(state: State) -> None:
    services = [state.workloads[id_] for id_ in state.services]
    for service in sorted(services, key=lambda s: (rank_of(s), -s.number), reverse=True):
        _scale(state, state.workloads[service.id], state.part(Demands).replicas(service))


def _scale(state: State, service: Workload, wanted: int) -> None:
    current: list[Allocation] = []
    outgoing: list[Allocation] = []
    for replica in state.members(service.id):
        node = state.nodes[replica.node]
        if replica.stage not in LEAVING and not node.silent:
            stale = replica.version != service.version or node.draining
            (outgoing if stale else current).append(replica)

    # Replicas that are on their way count as supply, or each report would start more.
    awake = [replica for replica in current if TERMS[replica.stage].planned.compute]
    asleep = [replica for replica in current if replica.stage is Stage.OFFLOADED]
    missing = wanted - len(awake)
    for replica in asleep:
        if missing > 0 and recall(state, [replica]):
            missing -= 1
    while missing > 0 and not service.not_before_ns and _add_replica(state, service.id):
        missing -= 1
    awake.sort(key=lambda replica: (replica.stage is not Stage.RUNNING, replica.rank))
    for replica in awake[wanted:]:
        stop(state, replica, "demand fell")

    if missing > 0:
        state.obstacles[service.id] = f"no room for {counted(missing, 'more replica')}"
    else:
        state.obstacles.pop(service.id, None)
    ready = sum(replica.stage is Stage.RUNNING for replica in awake)
    on_their_way = len(awake) > ready or any(m.stage in LEAVING for m in state.members(service.id))
    blocked = missing > 0 and not service.not_before_ns and not on_their_way
    _retire(state, outgoing, keep=max(wanted - ready, 0), make_room=blocked)


def _add_replica(state: State, id_: str) -> bool:
    taken = {replica.rank for replica in state.members(id_)}
    return start(state, state.workloads[id_], [next(n for n in count() if n not in taken)])


def _retire(state: State, outgoing: list[Allocation], keep: int, make_room: bool) -> None:
    """Outgoing replicas serve until new ones are ready, unless it is their room that those need."""
    serving = [replica for replica in outgoing if replica.stage is Stage.RUNNING][:keep]
    if make_room and serving and len(serving) == len(outgoing):
        serving.pop()
    for replica in outgoing:
        if replica not in serving:
            stop(state, replica, "replaced")
