"""Advance reservations as users see them: the list, and how they bear on one workload."""

from tidelane.core.placement.feasibility import selector_of
from tidelane.core.placement.lending import barring, is_for, stop_by_ns
from tidelane.core.provisioning.advance_reservations import gpus_on, is_working
from tidelane.core.scheduling.vacating import deadline_for
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import fits
from tidelane.model.records import Workload
from tidelane.model.reservations import AdvanceReservation, ReservationState, ReservationView
from tidelane.model.states import LEAVING, ClosedBy
from tidelane.model.units import MINUTE, NEVER, SECOND, roughly


def reservation_views(state: ClusterState) -> list[ReservationView]:
    found = sorted(state.advance_reservations.all.values(), key=lambda r: (r.start_ns, r.id))
    return [_view(state, reservation) for reservation in found]


def reservation_in_the_way(state: ClusterState, workload: Workload) -> AdvanceReservation | None:
    """The one that ends first, of those but for which it would have room, or any nodes at all."""
    if not (bars := barring(state, workload)):
        return None
    known, key = state.node_groups.remembered(state.now, state.swaps), tuple(r.id for r in bars)
    selector, shape, members = selector_of(state, workload), workload.shape, workload.spec.nodes.min
    if (question := (key, selector, shape, members)) not in known:
        barred, known[question] = state.advance_reservations.nodes_of(bars), None
        able = [
            info
            for info in state.node_infos.values()
            if info.open or info.node.closed_by is ClosedBy.MAINTENANCE
            if info.matches(selector) and fits(info.empty, info.node.hardware, shape)
        ]
        for infos in (able, [info for info in able if info.holds(shape)]):
            names = {info.node.id for info in infos}
            if len(names - barred) < members <= len(names):
                holding = (each for each in bars if not names.isdisjoint(each.nodes))
                known[question] = min(holding, key=lambda each: (each.end_ns, each.id))
    found: AdvanceReservation | None = known[question]
    return found


def kept_out_by(state: ClusterState, reservation: AdvanceReservation) -> str:
    queue = f" of queue {reservation.spec.queue}" if reservation.spec.queue else ""
    kept = f"the nodes that it could use are kept for {reservation.title}{queue}"
    if state.now < reservation.start_ns:
        return f"{kept}, which begins in {roughly(reservation.start_ns - state.now)}"
    if reservation.end_ns == NEVER:
        return f"{kept}, which has no end"
    return f"{kept}, which ends in {roughly(reservation.end_ns - state.now)}"


def ways_past(state: ClusterState, reservation: AdvanceReservation, job: Workload) -> list[str]:
    ways, left_ns = [], stop_by_ns(state, job, reservation.start_ns) - state.now
    if not job.is_service and left_ns >= 2 * MINUTE:
        limit = roughly(left_ns // MINUTE * MINUTE - MINUTE)
        ways.append(f"Set max_duration to less than {limit}, and it may run before that.")
    if reservation.spec.queue:
        ways.append(f"Use queue {reservation.spec.queue}, if you are a member of it.")
    return [*ways, 'Wait for it to end. See "tidelane reservations".']


def notice_for(state: ClusterState, workload: Workload) -> str:
    """What placed work has ahead of it, or nothing if it can stay to its end."""
    members = [each for each in state.members(workload.id) if each.stage not in LEAVING]
    notices = [
        (last_ns, deadline.cause)
        for member in members
        if (deadline := deadline_for(state, member))
        if (last_ns := stop_by_ns(state, workload, deadline.at_ns)) < member.ends_ns
    ]
    if not notices:
        return ""
    last_ns, cause = min(notices)
    who = "a replica" if workload.is_service else "it"
    return f"{who} has to leave within {roughly(last_ns - state.now)}, because {cause}"


def _view(state: ClusterState, reservation: AdvanceReservation) -> ReservationView:
    spec, has_ended = reservation.spec, reservation.state is ReservationState.ENDED
    infos = [state.node_infos[name] for name in reservation.nodes if name in state.node_infos]
    gpus = sum(gpus_on(i, reservation) for i in infos if is_working(state, i, reservation))
    ids = {allocation.workload for info in infos for allocation in info.allocations.values()}
    work = (state.workloads[id_] for id_ in ids if not has_ended)
    return ReservationView(
        name=reservation.id,
        queue=spec.queue,
        reason=spec.reason,
        state=reservation.state,
        starts_at=reservation.start_ns / SECOND,
        ends_at=None if reservation.end_ns == NEVER else reservation.end_ns / SECOND,
        nodes=list(reservation.nodes),
        gpus=gpus,
        missing_gpus=max(spec.gpu.count - gpus, 0) if spec.gpu and not has_ended else 0,
        to_leave=sorted(each.name for each in work if not is_for(state, reservation, each)),
    )
