"""Emptying nodes by a deadline, for an advance reservation or a drain, with the least work lost.

A job leaves just after what will be its last checkpoint if that helps anyone, and otherwise as late
as its grace allows, since it may yet finish or save on SIGTERM. A replica is replaced first.
"""

from typing import NamedTuple

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.grace import time_to_stop_ns
from tidelane.core.lifecycle.nodes import move_off
from tidelane.core.lifecycle.transitions import evict, staying
from tidelane.core.placement.lending import (
    EXIT_MARGIN_NS,
    SHORTEST_GANG_LOAN_NS,
    interrupting_nodes,
    next_against,
    replace_from_ns,
    stop_by_ns,
)
from tidelane.core.quota.borrowing import entitlement_now
from tidelane.core.scheduling.migration import Migrations
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import priority_of
from tidelane.model.changes import Change
from tidelane.model.records import Allocation, Declaration, Node, Workload
from tidelane.model.reservations import AdvanceReservation
from tidelane.model.states import LEAVING, NOMINATED, STAGE_RESOURCES, SUSPENDED, Stage
from tidelane.model.units import NEVER, SECOND

LOOK_AGAIN_NS = SECOND


class Deadline(NamedTuple):
    at_ns: int
    cause: str
    announced_ns: int = 0


def deadline_for(state: ClusterState, allocation: Allocation) -> Deadline | None:
    """When it must be off its node."""
    node, workload = state.nodes[allocation.node], state.workloads[allocation.workload]
    deadlines = []
    # A plain drain leaves replicas to be replaced, however long that takes.
    is_unhurried = workload.is_service and node.drain_by_ns == node.drained_ns
    if node.drain_by_ns != NEVER and not is_unhurried:
        cause = f"its node {node.id} was {node.closed}"
        deadlines.append(Deadline(node.drain_by_ns, cause, node.drained_ns))
    if reservation := next_against(state, node.id, workload):
        cause = f"its node {node.id} is needed for {reservation.title}"
        deadlines.append(Deadline(reservation.start_ns, cause, reservation.applied_ns))
    return min(deadlines, default=None)


class Vacating:
    """Deadlines and checkpoints are read from the records, so a restart loses none."""

    def __init__(self, state: ClusterState, migrations: Migrations) -> None:
        self._state, self._migrations = state, migrations
        self._reservations = state.advance_reservations
        self._due_ns, self._read = 0, 0
        self._is_idle = False
        self._held: dict[str, list[Allocation]] = {}
        """Jobs that have left, and the jobs above them that have yet to."""

    def run(self) -> None:
        """Before anything is placed."""
        state, reservations = self._state, self._reservations
        if self._is_idle and not (reservations.on_node or reservations.drain_deadlines):
            return
        self._is_idle, self._read, changes = False, 0, list(state.changes)
        for before, after in ((change.before, change.after) for change in changes):
            if not isinstance(before, Allocation):
                continue
            if not isinstance(after, Allocation):
                self._left(before)
            elif after.saved_ns > before.saved_ns and after.stage is before.stage:
                self._checkpointed(after.id, after.saved_ns - before.saved_ns)
        self._release_held()
        if state.now >= self._due_ns or any(map(_moves_deadlines, changes)):
            self._review()
            self._read = len(state.changes)

    def note_arrivals(self) -> None:
        """After everything is placed."""
        if self._is_idle:
            return
        state, reservations = self._state, self._reservations
        for change in state.changes[self._read :]:
            each = state.allocations.get(change.record.id)
            if each and self._is_spoken_for(each.node):
                self._due_ns = min(self._due_ns, self._next_ns(each))
        state.set_alarm("vacating", max(self._due_ns, state.now + 1))
        self._is_idle = not (reservations.on_node or reservations.drain_deadlines or self._held)

    def _is_spoken_for(self, node: str) -> bool:
        return node in self._reservations.on_node or node in self._reservations.drain_deadlines

    def _review(self) -> None:
        state, reservations = self._state, self._reservations
        names = sorted({*reservations.on_node, *reservations.drain_deadlines} & state.nodes.keys())
        ids = {id_ for name in names for id_ in state.node_infos[name].allocations}
        ids |= {a.id for service in state.services for a in state.members(service) if a.displaced}
        self._due_ns, again_ns = NEVER, state.now + LOOK_AGAIN_NS
        for id_ in sorted(ids):
            if id_ in state.allocations and self._next_ns(state.allocations[id_]) <= state.now:
                self._act_on(state.allocations[id_])
            if id_ in state.allocations:
                at_ns = self._next_ns(state.allocations[id_])
                self._due_ns = min(self._due_ns, at_ns if at_ns > state.now else again_ns)

    def _next_ns(self, allocation: Allocation) -> int:
        """When something is to be done about it. On a silent node, that waits for its return."""
        state, workload = self._state, self._state.workloads[allocation.workload]
        if allocation.stage in LEAVING or state.nodes[allocation.node].silent:
            return NEVER
        if not (deadline := self._deadline_of(allocation)):
            return 0 if allocation.displaced else NEVER
        if workload.is_service:
            from_ns = self._displaced_from_ns(allocation, deadline)
            if allocation.displaced != (state.now >= from_ns):
                return 0
            if not allocation.displaced:
                return from_ns
        elif allocation.stage in SUSPENDED and state.nodes[allocation.node].draining:
            return 0  # It cannot resume on a closed node, so it has nothing to wait for.
        return stop_by_ns(state, workload, deadline.at_ns)

    def _deadline_of(self, allocation: Allocation) -> Deadline | None:
        """A replica has the first of all its members'. A job's extra member may leave alone."""
        state = self._state
        members = state.gang(allocation) if allocation.workload in state.services else [allocation]
        return min(filter(None, (deadline_for(state, each) for each in members)), default=None)

    def _displaced_from_ns(self, replica: Allocation, deadline: Deadline) -> int:
        state = self._state
        if any(state.nodes[member.node].draining for member in state.gang(replica)):
            return 0
        return replace_from_ns(state, state.workloads[replica.workload], deadline.at_ns)

    def _act_on(self, allocation: Allocation) -> None:
        state, workload = self._state, self._state.workloads[allocation.workload]
        deadline = self._deadline_of(allocation)
        if workload.is_service:
            is_due = bool(deadline and state.now >= self._displaced_from_ns(allocation, deadline))
            if allocation.displaced != is_due:
                for member in state.gang(allocation):
                    state.put(replace(member, displaced=is_due))
            elif deadline and not self._awaits_successor(workload, deadline):
                self._stop_replica(allocation, deadline)
        elif allocation.stage is Stage.NOMINATED:
            withdraw(state, allocation)
        elif deadline:
            if allocation.stage in NOMINATED:
                withdraw(state, allocation)
            move_off(state, state.allocations[allocation.id], deadline.cause)

    def _awaits_successor(self, service: Workload, deadline: Deadline) -> bool:
        """With too little notice, the node is late sooner than the service is down."""
        state = self._state
        if state.now >= deadline.announced_ns + service.service.start_timeout:
            return False
        return state.now == deadline.announced_ns or any(
            STAGE_RESOURCES[each.stage].planned.compute and each.stage is not Stage.RUNNING
            for each in state.members(service.id)
            if not each.displaced and each.stage not in LEAVING
        )

    def _stop_replica(self, replica: Allocation, deadline: Deadline) -> None:
        state, service = self._state, self._state.workloads[replica.workload]
        evict(state, replica, deadline.cause)
        fair_ns = deadline.at_ns - stop_by_ns(state, service, deadline.at_ns) - EXIT_MARGIN_NS
        if fair_ns < time_to_stop_ns(state, service):
            for member in state.gang(replica):
                state.put(replace(member, kill_after_ns=fair_ns))

    def _checkpointed(self, id_: str, interval_ns: int) -> None:
        state = self._state
        saved = state.allocations.get(id_)
        if not saved or saved.stage is not Stage.RUNNING or saved.workload in state.services:
            return
        job, gang = state.workloads[saved.workload], staying(state, saved)
        deadlines = [deadline_for(state, member) for member in gang]
        deadline = min(filter(None, deadlines), default=None)
        if deadline is None or job.spec.preemption == "never" or len(gang) > job.spec.nodes.min:
            return
        last_ns = stop_by_ns(state, job, deadline.at_ns)
        if saved.saved_ns + interval_ns <= last_ns or saved.ends_ns <= last_ns:
            return
        migrations, cause = self._migrations, f"moved because {deadline.cause}"
        has_room = bool(migrations.placer.find(job, len(gang), 0, interrupting_nodes(state, job)))
        if has_room and migrations.move(job, cause):
            return
        # It has to leave anyway, so it goes even if its queue has no moves left.
        is_unbudgeted = has_room and not migrations.may_move(job)
        # Earlier than this, it would only borrow the same nodes again.
        is_late = last_ns - state.now < SHORTEST_GANG_LOAN_NS
        if is_unbudgeted or (None in deadlines and state.pending and is_late):
            evict(state, saved, deadline.cause)

    def _left(self, gone: Allocation) -> None:
        """If it started again before the jobs above it had left, they might evict it once more."""
        state = self._state
        if gone.stage not in LEAVING or gone.preempted_by or not self._is_spoken_for(gone.node):
            return
        if gone.workload in state.pending.class_of and gone.node in state.node_infos:
            job, there = state.workloads[gone.workload], state.node_infos[gone.node].allocations
            if above := [a for a in there.values() if _will_outrank(state, a, job)]:
                self._held[job.id] = above
                state.put(replace(job, not_before_ns=max(each.deadline_ns for each in above)))

    def _release_held(self) -> None:
        state = self._state
        for id_, above in list(self._held.items()):
            job = state.workloads.get(id_)
            if not job or job.not_before_ns != max(each.deadline_ns for each in above):
                del self._held[id_]
            elif not any(each.id in state.allocations for each in above):
                state.put(replace(job, not_before_ns=0))


def _will_outrank(state: ClusterState, leaving: Allocation, job: Workload) -> bool:
    other = state.workloads[leaving.workload]
    if leaving.stage not in LEAVING or leaving.deadline_ns == NEVER or other.is_service:
        return False
    is_owed = state.queues.have_guarantees and entitlement_now(state, other) > entitlement_now(
        state, job
    )
    return not other.outcome and (is_owed or priority_of(other) > priority_of(job))


def _moves_deadlines(change: Change) -> bool:
    before, after = change.before, change.after
    if isinstance(before, Workload) and isinstance(after, Workload):
        return before.spec is not after.spec
    return isinstance(change.record, Node | AdvanceReservation | Declaration)
