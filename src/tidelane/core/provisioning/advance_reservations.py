"""Giving advance reservations their nodes, beginning and ending them, and closing for repair."""

from msgspec.structs import replace

from tidelane.core.provisioning.registration import reopen
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pools import declared_pool
from tidelane.core.state.resources import accepts
from tidelane.model.reservations import AdvanceReservation, ReservationState
from tidelane.model.states import TRANSIENT_CLOSURES, ClosedBy
from tidelane.model.units import MINUTE, NEVER

SILENT_FOR_NS = MINUTE
"""A node that is back sooner keeps its place, so that an agent's restart moves nothing."""
_OUT_OF_ORDER = (ClosedBy.DRAIN, ClosedBy.PROVIDER, ClosedBy.HEALTH_CHECK, ClosedBy.JOB_FAILURES)
_REPLACEABLE = (ClosedBy.MAINTENANCE, *TRANSIENT_CLOSURES)


class ReservationKeeper:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._reservations = state, state.advance_reservations
        self._as_of: tuple[int, list[AdvanceReservation]] = (-1, [])
        self._due_ns = 0

    def run(self) -> None:
        state, live = self._state, self._reservations.live
        if not (live or self._as_of[1]):
            return
        if state.now < self._due_ns and self._as_of == (state.node_changes, list(live.values())):
            return
        assign_nodes(state)
        _close_for_maintenance(state)
        times = [at_ns for each in live.values() for at_ns in (each.start_ns, each.end_ns)]
        silent = (node.silent_since_ns for node in state.nodes.values() if live)
        times += (since_ns + SILENT_FOR_NS for since_ns in silent if since_ns is not None)
        self._due_ns = min((at_ns for at_ns in times if at_ns > state.now), default=NEVER)
        self._as_of = state.node_changes, list(live.values())
        state.set_alarm("advance reservations", self._due_ns)


def assign_nodes(state: ClusterState) -> None:
    """Maintenance chooses first, then those that name their nodes, and then the oldest."""
    settled: list[AdvanceReservation] = []
    for each in sorted(state.advance_reservations.live.values(), key=_precedence):
        if state.now >= each.end_ns:
            state.put(replace(each, state=ReservationState.ENDED))
            continue
        nodes = _nodes_for(state, each, [other for other in settled if other.overlaps(each)])
        stage = ReservationState.ACTIVE if state.now >= each.start_ns else ReservationState.UPCOMING
        settled.append(state.put(replace(each, nodes=tuple(sorted(nodes)), state=stage)))


def chosen_nodes(state: ClusterState) -> frozenset[str]:
    """Their pools keep these even when idle, or the next node would be emptied in their place."""
    live = state.advance_reservations.live.values()
    return state.advance_reservations.nodes_of([each for each in live if each.spec.gpu])


def matching(state: ClusterState, reservation: AdvanceReservation) -> list[NodeInfo]:
    terms, counts = reservation.spec.terms, reservation.spec.gpu
    infos = (info for info in state.node_infos.values() if info.matches(terms))
    return [info for info in infos if not counts or gpus_on(info, reservation)]


def gpus_on(info: NodeInfo, reservation: AdvanceReservation) -> int:
    models = reservation.spec.gpu.models if reservation.spec.gpu else ()
    return sum(d.usable and accepts(models, d.model) for d in info.node.hardware.devices)


def is_working(state: ClusterState, info: NodeInfo, reservation: AdvanceReservation) -> bool:
    """Whether the reservation can count on the node."""
    node = info.node
    is_gone = node.silent_since_ns is not None and state.now >= node.silent_since_ns + SILENT_FOR_NS
    is_broken = is_gone or node.closed_by in _OUT_OF_ORDER
    return reservation.is_maintenance or not (is_broken or node.expires_ns <= reservation.start_ns)


def _is_rented(state: ClusterState, info: NodeInfo) -> bool:
    """Such a node would go back to its pool as soon as it had been emptied."""
    pool, machine = declared_pool(state, info.node.pool), state.pools.machines.get(info.node.id)
    stands = machine.standing if machine else info.node.closed_by is ClosedBy.NOT_BORROWED
    return bool(pool and pool.borrows and not stands)


def _precedence(reservation: AdvanceReservation) -> tuple[bool, bool, int, str]:
    counts = reservation.spec.gpu is not None
    return not reservation.is_maintenance, counts, reservation.created_ns, reservation.id


def _nodes_for(
    state: ClusterState, reservation: AdvanceReservation, ahead: list[AdvanceReservation]
) -> list[str]:
    infos, spec = matching(state, reservation), reservation.spec
    if spec.gpu is None:
        rivals = [each for each in ahead if not each.is_maintenance]
        taken = state.advance_reservations.nodes_of(rivals)
        return [info.node.id for info in infos if info.node.id not in taken]
    taken, held = state.advance_reservations.nodes_of(ahead), set(reservation.nodes)
    others = [
        each for each in state.advance_reservations.live.values() if each.overlaps(reservation)
    ]
    wanted_by_others = state.advance_reservations.nodes_of(others)

    def drawbacks(info: NodeInfo) -> tuple[object, ...]:
        name, work = info.node.id, info.allocations.values()
        pinned = sum(state.workloads[a.workload].spec.preemption == "never" for a in work)
        used = sum(len(a.devices) * a.size for a in work)
        is_new = name not in held
        return is_new, name in wanted_by_others, not info.open, info.borrowed, pinned, used, name

    infos = [info for info in infos if info.node.id not in taken and not _is_rented(state, info)]
    working = [info for info in infos if is_working(state, info, reservation)]
    chosen, missing = [], spec.gpu.count
    for info in sorted(working, key=drawbacks):
        chosen.append(info.node.id)
        if (missing := missing - gpus_on(info, reservation)) <= 0:
            return chosen
    # With no substitute, it keeps its broken nodes, which may come back.
    return list({*chosen, *(info.node.id for info in infos if info.node.id in held)})


def _close_for_maintenance(state: ClusterState) -> None:
    """A node that is closed for another cause stays so, and is closed anew if that ends first."""
    for node in list(state.nodes.values()):
        here = state.advance_reservations.on_node.get(node.id, ())
        under_way = [each for each in here if each.is_maintenance and each.start_ns <= state.now]
        if under_way and node.closed_by in _REPLACEABLE:
            state.put(node.cordoned(ClosedBy.MAINTENANCE, under_way[0].title))
        elif node.closed_by is ClosedBy.MAINTENANCE:
            reopen(state, node)
