"""The scheduling cycle: one pass over the jobs that want resources, best first."""

from tidelane.core.preemption.claim import USUAL, Claim, Grounds
from tidelane.core.quota.fair_share import save_usage
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.scheduling.migration import Migrations
from tidelane.core.scheduling.order import JobOrder, Kind, yields_to_gpu_jobs
from tidelane.core.scheduling.reservations import PATIENCE_NS
from tidelane.core.scheduling.staging import MAX_PLACED, Staging
from tidelane.core.scheduling.suspended import SuspendedJobs, is_long_suspended, suspended_gang
from tidelane.core.state.pending import SCHEDULED, Cause, PendingClass, Reservation
from tidelane.model.records import Workload
from tidelane.model.states import Stage
from tidelane.model.units import HOUR, MINUTE, NEVER

MAX_CYCLES_PER_STEP = 3
BACKFILL_DEPTH = 500
SEARCH_AFTER_NS = MINUTE
"""How long a job waits before the costlier ways to start it are tried."""
EVICT_AFTER_NS = 6 * HOUR
"""How long a holder spares the backfillers on crowded cards, which would lose work to it."""


class SchedulingCycle:
    def __init__(self, scheduler: Scheduler, migrations: Migrations, staging: Staging) -> None:
        self._staging = staging
        self._state, self._scheduler, self._migrations = scheduler.state, scheduler, migrations
        self._reservations, self._suspended = scheduler.reservations, SuspendedJobs(self._state)
        self._next_search_ns, self._wake_ns = 0, NEVER

    def run(self) -> None:
        state, pending = self._state, self._state.pending
        for _ in range(MAX_CYCLES_PER_STEP):
            if not (state.needs_scheduling or pending.untried):
                return
            changes = len(state.changes)
            self._run_cycle()
            # A job whose nomination was taken from it is back, and has not had a turn.
            pending.untried = {c: None for c in pending.untried if c.jobs and not c.outcome.blocked}
            # A queue that has just passed its guarantee is open to reclaims that failed before.
            state.needs_scheduling = len(state.changes) > changes and state.queues.have_guarantees
            if state.changes:
                save_usage(state)
        if state.needs_scheduling or pending.untried:
            state.set_alarm("another cycle", state.now + 1)

    def _run_cycle(self) -> None:
        # 1. Jobs that were moved take the devices that were kept for them.
        self._migrations.finish()
        # 2. Each pending class and each suspended job has a turn. One that is blocked reserves.
        order = self._begin()
        for turn in order:
            if turn.kind is Kind.RESUMING:
                self._resume(turn.job)
            elif alike := self._state.pending.class_of.get(turn.job.id):
                if self._schedule(alike) and alike.jobs:
                    order.add(alike.head)
            elif is_long_suspended(self._state, turn.job):
                self._suspended.moved_any |= self._migrations.move_suspended(turn.job)
        # 3. Elastic jobs grow last, so that they take only what nobody waits for.
        for id_ in list(self._state.elastic):
            self._grow(self._state.workloads[id_])
        self._end()

    def _begin(self) -> JobOrder:
        state, pending = self._state, self._state.pending
        classes = list(pending.classes.values())
        if not state.needs_scheduling:
            # Nothing has come free, so only newcomers can start. Holders keep their place.
            classes = list(dict.fromkeys((*self._reservations.holders(), *pending.untried)))
        else:
            self._staging.begin_cycle()
        self._reservations.begin_cycle()
        self._wake_ns = NEVER
        heads = [alike.head for alike in classes if alike.jobs] + self._suspended.that_would_move()
        return JobOrder(state, heads, self._suspended.that_may_resume())

    def _end(self) -> None:
        state = self._state
        self._suspended.end_cycle()
        if state.now >= self._next_search_ns:
            # The longer the holders have waited, the less a minute more matters.
            submitted = (alike.head.submitted_ns for alike in self._reservations.holders())
            pause_ns = (state.now - max(submitted, default=state.now)) // 10
            self._next_search_ns = state.now + min(max(pause_ns, SEARCH_AFTER_NS), PATIENCE_NS)
        state.set_alarm("costlier search", self._wake_ns, schedules=True)

    def _schedule(self, alike: PendingClass) -> bool:
        """Start the head of a class, or else a job of the class that backfills."""
        job, span = alike.head, alike.key.nodes
        # An elastic job takes its extra nodes at once only when nobody else is waiting.
        max_members = span.max if len(self._state.pending) == 1 else 0
        extras = self._state.elastic and self._is_due(job.submitted_ns + SEARCH_AFTER_NS)
        grounds = USUAL | Grounds.EXTRAS if extras else USUAL
        claim = Claim(job, span.min, grounds, max_members)
        if alike.key.data:
            outcome = self._staging.try_schedule(claim, alike.jobs[1:MAX_PLACED])
        else:
            outcome = self._scheduler.try_schedule(claim)
        if outcome.blocked:
            alike.outcome = outcome
            if outcome.reservation and not yields_to_gpu_jobs(self._state, job):
                # A holder that is itself kept waiting by another must not gain a place on it.
                holder = self._state.pending.class_of.get(outcome.reservation.job.id)
                outcome.reservation.holding |= not (holder and holder.outcome.reservation)
            reservation = self._reservations.reserve_for(alike)
            if not (reservation and self._search_harder(reservation)):
                return alike.key.time_limited and self._backfill(alike)
        alike.outcome = SCHEDULED
        self._reservations.release(alike)
        return True

    def _search_harder(self, reservation: Reservation) -> bool:
        """For a holder only, and only now and then: preempt equals, or move small jobs aside."""
        job, first_ns = reservation.job, reservation.job.submitted_ns + SEARCH_AFTER_NS
        if not self._is_due(self._next_search_ns if reservation.searched else first_ns):
            return False
        reservation.searched, grounds = True, USUAL | Grounds.EXTRAS
        if self._is_due(job.submitted_ns + PATIENCE_NS):
            grounds |= Grounds.BACKFILLERS
            if self._is_due(reservation.since_ns + EVICT_AFTER_NS):
                grounds |= Grounds.CROWDED
        claim = Claim(job, job.spec.nodes.min, grounds)
        if not self._scheduler.try_schedule(claim).blocked:
            return True
        return reservation.wants_nodes and self._migrations.defragment(claim)

    def _is_due(self, at_ns: int) -> bool:
        """If it is not yet, a cycle will run when it is."""
        if self._state.now < at_ns:
            self._wake_ns = min(self._wake_ns, at_ns)
        return self._state.now >= at_ns

    def _backfill(self, alike: PendingClass) -> bool:
        """The jobs of a class differ in their time limits, and a shorter one may end in time.

        That is before a reservation of either kind begins, or before a borrowed node goes back.
        """
        reserved = alike.outcome.blocked in (Cause.NODES_RESERVED, Cause.QUOTA_RESERVED)
        if not (reserved or self._state.pools.machines or self._state.advance_reservations.on_node):
            return False
        shortest_ns = alike.head.time_limit_ns or NEVER
        for job in alike.jobs[1:BACKFILL_DEPTH]:
            if (limit_ns := job.time_limit_ns or NEVER) < shortest_ns:
                shortest_ns = limit_ns
                if not self._scheduler.try_schedule(Claim(job, alike.key.nodes.min)).blocked:
                    return True
        return False

    def _resume(self, job: Workload) -> None:
        if gang := suspended_gang(self._state, job):
            self._scheduler.try_schedule(Claim(job, len(gang), USUAL | Grounds.AGE).to_resume(gang))

    def _grow(self, job: Workload) -> None:
        """Into free nodes, and up to its queue's guarantee into borrowed ones."""
        state, members = self._state, self._state.members(job.id)
        if job.finishing or job.outcome or any(m.stage is not Stage.RUNNING for m in members):
            return
        while members and (lacking := job.spec.nodes.max - len(members)):
            job, used = state.workloads[job.id], {member.node for member in members}
            claim = Claim(job, 1, Grounds.GUARANTEE, lacking, used, essential=False)
            if (self._staging if job.spec.data else self._scheduler).try_schedule(claim).blocked:
                return
            members = state.members(job.id)
