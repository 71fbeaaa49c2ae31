"""One round over the jobs that want room, best first."""

from collections.abc import Collection
from itertools import count

from tidelane.core.lifecycle.transitions import allocate
from tidelane.core.placement.search import find_placements
from tidelane.core.preemption.policy import (
    Levelling,
    PreemptionPolicy,
    Seniority,
    might_displace_anyone,
)
from tidelane.core.quota.fair_share import save_usage
from tidelane.core.quota.limits import admission_hold_on, is_short_of_quota
from tidelane.core.scheduling.attempt import recall, start_by
from tidelane.core.scheduling.backfill import PATIENCE_NS
from tidelane.core.scheduling.lookahead import secure
from tidelane.core.scheduling.migration import defragment, move_job
from tidelane.core.scheduling.order import JobOrder
from tidelane.core.scheduling.quota_reservations import is_behind_a_leaver
from tidelane.core.scheduling.reservations import RETRY_NS, Front
from tidelane.core.scheduling.suspended import is_long_parked, parked_members
from tidelane.core.state.cluster_state import CYCLE_ALARM, ClusterState
from tidelane.core.state.pending import priority_of
from tidelane.core.state.resources import fits
from tidelane.core.state.store import Mark
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import Stage
from tidelane.model.units import MINUTE, NEVER

BACKFILL_DEPTH = 32
DEFRAGMENT_AFTER_NS = MINUTE
MAX_ROUNDS = 3


def schedule_jobs(state: ClusterState) -> None:
    for _ in range(MAX_ROUNDS):
        if not (state.needs_scheduling or state.pending.untried):
            break
        changes = len(state.changes)
        Cycle(state).run()
        state.pending.untried.clear()
        # A queue that has just passed its guarantee has become open to claims that failed.
        state.needs_scheduling = len(state.changes) > changes and state.queues.have_guarantees
        if state.changes:
            save_usage(state)
    state.secured.clear()


class Cycle:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._fronts, self._moves = state.fronts, state.migrations
        self._indexes, self._quotas = state.node_indexes, state.queues.bind_anyone
        self._earmarks = state.earmarks
        self._kept: frozenset[str] = frozenset()

    def run(self) -> None:
        state, parked, moved = self._state, self._state.suspended_jobs, False
        everyone = state.needs_scheduling
        self._moves.complete()
        self._earmarks.refresh(everyone)
        self._kept = self._moves.kept_nodes()
        firsts = self._firsts(everyone) + parked.that_would_move()
        for front in self._fronts.all:
            front.begin_round()
        turns = JobOrder(state, firsts, parked.that_may_return())
        for job, returning in turns:
            if returning:
                self._recall(job)
            elif request := state.pending.key_by_id.get(job.id):
                line = state.pending.lines[request]
                if self._serve(line, request.time_limited) and line:
                    turns.add(state.workloads[line[0][1]])
            elif self._has_room(job) and is_long_parked(state, job):
                cause = "moved, since it was parked for long and other GPUs are free"
                if move_job(state, job, cause, self._barred(job), counted=False):
                    self._kept, moved = self._moves.kept_nodes(), True
        for id_ in list(state.elastic):
            self._grow(state.workloads[id_])
        parked.round_over(moved)

    def _firsts(self, everyone: bool) -> list[Workload]:
        """The first of each line, but for those that a quota holds back whatever their turn."""
        state = self._state
        lines = state.pending.lines
        if not everyone:
            # Those that were first keep their place, so that a newcomer cannot take their nodes.
            blocked = (job for front in self._fronts.all for job in front.blocked)
            first = (state.pending.key_by_id.get(job.id) for job in blocked)
            lines = {r: lines[r] for r in (*first, *state.pending.untried) if r and r in lines}
        firsts = [(request.rank, state.workloads[line[0][1]]) for request, line in lines.items()]
        return [
            job
            for rank, job in firsts
            if not self._quotas
            or might_displace_anyone(state, rank)
            or not is_short_of_quota(state, job)
        ]

    def _serve(self, line: list[tuple[int, str]], time_limited: bool) -> bool:
        """Start the first of a line, or else the first whose shorter time limit lets it in."""
        state = self._state
        first = state.workloads[line[0][1]]
        if admission_hold_on(state, first):
            return False
        if self._quotas and is_short_of_quota(state, first):
            return self._preempt(first)
        if not self._earmarks.against(first):
            if self._start(first):
                return True
            if (front := self._fronts.place_for(first)) and state.feasibility.has_nodes_for(first):
                if not front.blocked and self._push(first, front):
                    return True
                front.blocked.append(first)
        if time_limited and self._has_room(first):
            shortest_ns = first.job.max_duration or NEVER
            for _, id_ in line[1:BACKFILL_DEPTH]:
                job = state.workloads[id_]
                if (limit_ns := job.job.max_duration or NEVER) < shortest_ns:
                    shortest_ns = limit_ns
                    if not self._earmarks.against(job) and self._start(job):
                        return True
        return False

    def _start(self, job: Workload) -> bool:
        state, span = self._state, job.job.nodes
        if self._has_room(job):
            # An elastic gang takes its extra nodes only when nobody else is waiting for them.
            most = span.max if len(state.pending.key_by_id) == 1 else span.min
            if placements := find_placements(state, job, span.min, self._barred(job), most):
                allocate(state, job, range(len(placements)), placements, Stage.STARTING)
                return True
        return self._preempt(job)

    def _preempt(self, job: Workload) -> bool:
        state = self._state
        if not (might_displace_anyone(state, priority_of(job)) or self._room_is_coming(job)):
            return False
        if self._quotas and is_behind_a_leaver(state, job):
            return False
        rights, mark = PreemptionPolicy(state, job), state.mark()
        if not self._claim(rights, self._kept):
            return False
        if not self._fronts.before(job):
            return True
        seated = [member.node for member in state.members(job.id)]
        # Working out a reservation is dear, so it waits until there is something to bar.
        state.roll_back(mark)
        excluded = self._barred(job)
        return self._claim(rights, excluded if any(n in excluded for n in seated) else self._kept)

    def _claim(self, rights: PreemptionPolicy, excluded: Collection[str]) -> bool:
        job, mark = rights.claimant, self._state.mark()
        return start_by(rights, range(job.job.nodes.min), excluded) and self._keeps(job, mark)

    def _recall(self, job: Workload) -> None:
        mark = self._state.mark()
        if (members := parked_members(self._state, job)) and recall(self._state, members):
            self._keeps(job, mark)

    def _keeps(self, job: Workload, mark: Mark) -> bool:
        """Undoes a claim that has victims, if another queue would reclaim its room at once."""
        state = self._state
        changed = (change.record for change in state.changes[mark[0] :])
        victims = (r for r in changed if isinstance(r, Allocation) and r.workload != job.id)
        if state.queues.have_guarantees and any(victims) and not secure(state, job):
            state.roll_back(mark)
            return False
        return True

    def _has_room(self, job: Workload) -> bool:
        return self._indexes[job.shape.selector].holds(job.shape)

    def _room_is_coming(self, job: Workload) -> bool:
        infos = self._state.in_transit.values()
        return any(fits(info.planned, info.node.hardware, job.shape) for info in infos)

    def _push(self, job: Workload, front: Front) -> bool:
        """The dearer ways to start the first job that is blocked, tried now and then."""
        state = self._state
        if front.pushed_id != job.id:
            front.pushed_id, front.push_ns = job.id, job.submitted_ns + DEFRAGMENT_AFTER_NS
        again_ns = front.push_ns
        if state.now >= front.push_ns:
            if state.elastic and self._claim(Levelling(state, job), self._kept):
                return True
            patient_ns = job.submitted_ns + PATIENCE_NS
            senior = state.now >= patient_ns and state.can_offload
            if senior and self._claim(Seniority(state, job), self._kept):
                return True
            if defragment(state, job, self._kept):
                self._kept = self._moves.kept_nodes()
                return True
            waited_ns = state.now - job.submitted_ns
            front.push_ns = state.now + min(max(RETRY_NS, waited_ns // 10), PATIENCE_NS)
            again_ns = max(patient_ns, front.push_ns) if state.now < patient_ns else NEVER
        state.set_alarm(f"{CYCLE_ALARM}first in line {front.number}", again_ns)
        return False

    def _barred(self, job: Workload) -> Collection[str]:
        excluded = self._kept
        for front in self._fronts.before(job):
            if nodes := front.barred_to(job):
                excluded |= nodes
        return excluded

    def _grow(self, job: Workload) -> None:
        state, members = self._state, self._state.members(job.id)
        lacking = job.job.nodes.max - len(members)
        if not lacking or job.finishing or job.outcome or admission_hold_on(state, job):
            return
        running = all(member.stage is Stage.RUNNING for member in members)
        if running and self._has_room(job) and not self._earmarks.against(job):
            excluded = {*self._barred(job), *(member.node for member in members)}
            if placements := find_placements(state, job, 1, excluded, lacking):
                taken = {member.rank for member in members}
                ranks = (rank for rank in count() if rank not in taken)
                allocate(state, job, ranks, placements, Stage.STARTING)
