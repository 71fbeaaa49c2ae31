"""Who may use a node before an advance reservation of it begins, and until when."""

from tidelane.core.lifecycle.grace import grace_ns, time_to_stop_ns
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Workload
from tidelane.model.reservations import AdvanceReservation
from tidelane.model.units import DAY, HOUR, MINUTE, NEVER, SECOND

EXIT_MARGIN_NS = 5 * SECOND
"""Allowed beyond the grace, for work to be seen gone."""
LAST_REQUESTS_NS = MINUTE
"""What a replica that nothing could replace gets for the requests that it has in hand."""
SHORTEST_LOAN_NS = 5 * MINUTE
SHORTEST_GANG_LOAN_NS = HOUR
"""A gang that is stopped before its first checkpoint has wasted unreserved nodes too."""
AVOID_WITHIN_NS = DAY


def is_for(state: ClusterState, reservation: AdvanceReservation, workload: Workload) -> bool:
    return any(q.name == reservation.spec.queue for q in state.queues[workload.spec.queue].path)


def next_against(state: ClusterState, node: str, workload: Workload) -> AdvanceReservation | None:
    """The first reservation of the node for which the workload has to leave."""
    here = state.advance_reservations.on_node.get(node, ())
    return next((each for each in here if not is_for(state, each, workload)), None)


def stop_by_ns(state: ClusterState, workload: Workload, empty_ns: int) -> int:
    """When it must be told to stop, if it is to have its grace and be gone by then."""
    stopping_ns = grace_ns(state, workload) + EXIT_MARGIN_NS
    if workload.is_service:
        stopping_ns += min(workload.service.drain_timeout, LAST_REQUESTS_NS)
    return empty_ns - stopping_ns


def replace_from_ns(state: ClusterState, service: Workload, empty_ns: int) -> int:
    """Early enough for the slowest start that it allows, and then for its longest request."""
    lead_ns = service.service.start_timeout + time_to_stop_ns(state, service)
    return empty_ns - lead_ns - EXIT_MARGIN_NS


def ends_in_time(state: ClusterState, job: Workload, empty_ns: int, at_ns: int) -> bool:
    return at_ns + (job.time_limit_ns or NEVER) <= stop_by_ns(state, job, empty_ns)


def may_borrow(
    state: ClusterState, reservation: AdvanceReservation, workload: Workload, at_ns: int
) -> bool:
    """Whether it could start on the nodes at that time, and would end or give way in time."""
    start_ns = reservation.start_ns
    if at_ns >= reservation.end_ns or is_for(state, reservation, workload):
        return True
    if workload.is_service:
        return at_ns < replace_from_ns(state, workload, start_ns)
    if ends_in_time(state, workload, start_ns, at_ns):
        return True
    loan_ns = SHORTEST_GANG_LOAN_NS if workload.spec.nodes.min > 1 else SHORTEST_LOAN_NS
    gives_way = workload.spec.preemption != "never"
    return gives_way and at_ns + loan_ns <= stop_by_ns(state, workload, start_ns)


def is_lent_to(state: ClusterState, node: str, workload: Workload, at_ns: int) -> bool:
    here = state.advance_reservations.on_node.get(node, ())
    return all(may_borrow(state, each, workload, at_ns) for each in here)


def barring(state: ClusterState, workload: Workload) -> list[AdvanceReservation]:
    """The reservations on whose nodes it may not start now."""
    live = state.advance_reservations.live.values()
    return [each for each in live if not may_borrow(state, each, workload, state.now)]


def barred_nodes(state: ClusterState, workload: Workload) -> frozenset[str]:
    return state.advance_reservations.nodes_of(barring(state, workload))


def interrupting_nodes(state: ClusterState, workload: Workload) -> frozenset[str]:
    """Those that it may soon have to leave. It takes them only if no others have room."""
    return state.advance_reservations.nodes_of(
        [
            each
            for each in state.advance_reservations.live.values()
            if each.start_ns < state.now + AVOID_WITHIN_NS and not is_for(state, each, workload)
            if not ends_in_time(state, workload, each.start_ns, state.now)
        ]
    )


def own_nodes(state: ClusterState, workload: Workload) -> frozenset[str]:
    """Those that are kept for it now. It takes them first, since nobody else can."""
    live = state.advance_reservations.live.values()
    return state.advance_reservations.nodes_of(
        [each for each in live if each.start_ns <= state.now and is_for(state, each, workload)]
    )
