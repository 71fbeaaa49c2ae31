"""Accepting, changing and removing a `type: reservation`."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tidelane.core.placement.lending import is_for, stop_by_ns
from tidelane.core.provisioning.advance_reservations import assign_nodes, gpus_on, matching
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.reservations import AdvanceReservation
from tidelane.model.specs.base import Spec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.reservation import ReservationSpec
from tidelane.model.states import LEAVING
from tidelane.model.units import NEVER, counted

MAX_RESERVATIONS = 256
"""That have not ended. Each placement looks at them all."""
NAMES_SHOWN = 5


def reserve(state: ClusterState, spec: ReservationSpec) -> None:
    """An edit keeps the start that a delay came to, unless it changes `from` itself."""
    reservations = state.advance_reservations
    if spec.name not in reservations.live and len(reservations.live) >= MAX_RESERVATIONS:
        raise Refused(f"there are {MAX_RESERVATIONS} reservations, which is the limit. Delete one.")
    before, start_ns = reservations.all.get(spec.name), min(spec.start_ns(state.now), NEVER - 1)
    if before and (before.spec.from_, before.spec.timezone) == (spec.from_, spec.timezone):
        start_ns = before.start_ns
    end_ns = min(start_ns + (spec.lasts or NEVER), NEVER)
    created_ns, nodes = (before.created_ns, before.nodes) if before else (state.now, ())
    state.put(AdvanceReservation(spec.name, spec, start_ns, end_ns, state.now, created_ns, nodes))


def check_reservations(state: ClusterState, specs: Sequence[Spec]) -> None:
    """Asked once all the specs of a request are in place, and the pruned ones are gone."""
    if not state.advance_reservations.live:
        return
    numbered = [(n, spec) for n, spec in enumerate(specs) if isinstance(spec, ReservationSpec)]
    if not numbered:
        return
    assign_nodes(state)
    queues, problems = {"default", *(queue.name for queue in state.declared(QueueSpec))}, []
    for document, spec in numbered:
        reservation = state.advance_reservations.live.get(spec.name)
        if not (spec.queue and reservation and reservation.applied_ns == state.now):
            continue
        if spec.queue not in queues:
            message = f'there is no queue "{spec.queue}". {suggestion(spec.queue, queues)}'
            problems.append(Problem(message, "queue", document))
        elif rival := _rival_of(state, reservation):
            message = (
                f"reservation {rival.id} needs the same nodes for some of that time. "
                'Choose another time or other nodes. See "tidelane reservations".'
            )
            problems.append(Problem(message, "gpu" if spec.gpu else "selector", document))
    if problems:
        raise Refused(*problems)


def check_queue_is_unreserved(state: ClusterState, queue: str) -> None:
    for reservation in state.advance_reservations.live.values():
        if reservation.spec.queue == queue != "default":
            raise Refused(f"queue {queue} has the reservation {reservation.id}. Delete that first.")


def reservation_warnings(state: ClusterState, spec: ReservationSpec) -> Iterator[str]:
    if not (reservation := state.advance_reservations.live.get(spec.name)):
        yield f'{spec.name} has ended. To hold it again, change "from".'
        return
    for name in islice((name for name in spec.node_list if name not in state.nodes), 3):
        yield f'no node "{name}" has joined. See "tidelane nodes".'
    gpus = _gpus_of(state, reservation)
    if not reservation.nodes:
        yield f"no node suits {spec.name} now. It takes those that join later."
    elif spec.gpu and gpus < spec.gpu.count:
        yield f"{spec.name} has only {counted(gpus, 'GPU')}. It takes more as nodes join or reopen."
    elif spec.gpu and gpus > spec.gpu.count:
        yield f"{spec.name} keeps whole nodes, and so {gpus} GPUs."
    for other in state.advance_reservations.live.values():
        if other.overlaps(reservation) and other.is_maintenance != reservation.is_maintenance:
            repair, kept = (other, reservation) if other.is_maintenance else (reservation, other)
            wanted = {i.node.id for i in matching(state, kept)} if _is_short(state, kept) else ()
            if not {*wanted, *kept.nodes}.isdisjoint(repair.nodes):
                yield f"maintenance {repair.id} takes nodes from reservation {kept.id}."
    yield from _work_warnings(state, reservation)


def _work_warnings(state: ClusterState, reservation: AdvanceReservation) -> Iterator[str]:
    pinned, late = set[str](), set[str]()
    for name in state.nodes.keys() & reservation.nodes:
        for allocation in state.node_infos[name].allocations.values():
            workload = state.workloads[allocation.workload]
            last_ns = stop_by_ns(state, workload, reservation.start_ns)
            stays = is_for(state, reservation, workload) or allocation.stage in LEAVING
            if not stays and allocation.ends_ns > last_ns:
                if workload.spec.preemption == "never":
                    pinned.add(workload.name)
                if last_ns < state.now:
                    late.add(workload.name)
    if pinned:
        yield f'it will stop work that says "preemption: never": {_some(pinned)}.'
    if late:
        yield f"it begins too soon for its nodes to be empty. This work leaves now: {_some(late)}."


def _some(names: set[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _rival_of(state: ClusterState, reservation: AdvanceReservation) -> AdvanceReservation | None:
    """Another queue's reservation that wants its nodes, where one of the two goes short."""
    wanted = {info.node.id for info in matching(state, reservation)}
    for other in state.advance_reservations.live.values():
        if other.overlaps(reservation) and not other.is_maintenance:
            theirs = {info.node.id for info in matching(state, other)}
            if (_is_short(state, reservation) and not wanted.isdisjoint(other.nodes)) or (
                _is_short(state, other) and not theirs.isdisjoint(reservation.nodes)
            ):
                return other
    return None


def _is_short(state: ClusterState, reservation: AdvanceReservation) -> bool:
    if reservation.spec.gpu:
        return _gpus_of(state, reservation) < reservation.spec.gpu.count
    return len(reservation.nodes) < len(matching(state, reservation))


def _gpus_of(state: ClusterState, reservation: AdvanceReservation) -> int:
    names = state.nodes.keys() & reservation.nodes
    return sum(gpus_on(state.node_infos[name], reservation) for name in names)
