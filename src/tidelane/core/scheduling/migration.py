"""Moving a job, which is an eviction with devices reserved at the other end."""

from collections import Counter
from collections.abc import Sequence, Set
from functools import partial
from itertools import islice

from msgspec.structs import replace

from tidelane.core.lifecycle.transitions import allocate, evict
from tidelane.core.preemption.claim import Claim, Grounds
from tidelane.core.preemption.cost import Rung, Victim
from tidelane.core.preemption.policy import PreemptionPolicy
from tidelane.core.preemption.victim_index import VictimClass
from tidelane.core.quota.limits import Headroom, admission_hold_on
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import Reservation, priority_of
from tidelane.core.state.queues import Charge
from tidelane.core.state.resources import Placement
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STUCK_WITH, Entitlement, Stage
from tidelane.model.units import HOUR

DEFRAGMENT_TRIES = 4


class Migrations:
    """Not journaled: after a restart a job that was being moved takes its turn like any other."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._state, self._scheduler, self.placer = scheduler.state, scheduler, scheduler.placer
        self._under_way = scheduler.reservations.for_migrations
        self._moved_ns: dict[str, dict[str, int]] = {}
        """By queue, when each job was moved within the last hour."""

    def budget_of(self, queue: str) -> int:
        """How many more of a queue's running jobs may be moved now."""
        recent = self._moved_ns.get(queue, {})
        for id_ in [id_ for id_, at_ns in recent.items() if at_ns + HOUR <= self._state.now]:
            del recent[id_]
        return max(self._state.queues[queue].spec.moves_per_hour - len(recent), 0)

    def may_move(self, job: Workload) -> bool:
        if job.spec.preemption == "never" or admission_hold_on(self._state, job):
            return False
        queue = job.spec.queue
        return self.budget_of(queue) > 0 and job.id not in self._moved_ns.get(queue, ())

    def move(self, job: Workload, cause: str) -> bool:
        """Move a running job, if its queue allows that and it fits elsewhere as things are."""
        moved = self.may_move(job) and self._move(job, cause)
        if moved:
            self._moved_ns.setdefault(job.spec.queue, {})[job.id] = self._state.now
        return moved

    def may_move_saved(self, job: Workload) -> bool:
        """A job that has just saved loses no work, so any budget above zero allows it."""
        has_moves = self._state.queues[job.spec.queue].spec.moves_per_hour > 0
        is_held = admission_hold_on(self._state, job)
        return has_moves and job.spec.preemption != "never" and not is_held

    def move_saved(self, job: Workload, cause: str, avoided: Set[str]) -> bool:
        return self.may_move_saved(job) and self._move(job, cause, avoided)

    def move_suspended(self, job: Workload) -> bool:
        """It makes no progress where it is, so its queue's budget does not apply."""
        cause = "moved, because it was suspended for long and other GPUs are free"
        return not admission_hold_on(self._state, job) and self._move(job, cause)

    def defragment(self, claim: Claim) -> bool:
        """Start a job for which enough GPUs are free, but not together."""
        state, job, mark = self._state, claim.workload, self._state.mark()
        if not 0 < job.gang_milli <= self.placer.free_gpu_milli():
            return False
        withheld = self._scheduler.reservations.withheld_from(claim, preempting=True)
        tried = set(withheld.nodes)
        free_nodes = len(list(islice(self.placer.candidates(job, tried), claim.members)))
        if claim.members - free_nodes > sum(self.budget_of(q.name) for q in state.queues.all()):
            return False
        policy = partial(_MigrationPolicy, self)
        for _ in range(DEFRAGMENT_TRIES if claim.members == 1 else 1):
            claim = claim._replace(excluded=tried)
            if not (room := self._scheduler.preemptor.make_room(claim, withheld.quota, policy)):
                return False
            allocate(state, job, room.placements, Stage.NOMINATED)
            moved = [state.workloads[victim.allocation.workload] for victim in room.victims]
            moved.sort(key=lambda other: other.gang_milli, reverse=True)
            if self.is_within_budget(moved) and self._reserve_elsewhere(moved):
                for other in moved:
                    self._moved_ns.setdefault(other.spec.queue, {})[other.id] = state.now
                return True
            tried.update(victim.allocation.node for victim in room.victims)
            state.roll_back(mark)
        return False

    def is_within_budget(self, jobs: Sequence[Workload]) -> bool:
        by_queue = Counter(job.spec.queue for job in jobs)
        return all(count <= self.budget_of(queue) for queue, count in by_queue.items())

    def finish(self) -> None:
        """Start the jobs that have exited, and forget the moves that are over."""
        state = self._state
        for id_, reservation in list(self._under_way.items()):
            job, placements = state.workloads.get(id_), reservation.devices
            if job and id_ in state.pending.class_of:
                claim = Claim(job, len(placements), Grounds.NONE, placements=placements)
                self._scheduler.try_schedule(claim)
            is_stuck = any(member.stage in STUCK_WITH.values() for member in state.members(id_))
            if not job or job.outcome or job.attempt != reservation.job.attempt or is_stuck:
                del self._under_way[id_]

    def _move(self, job: Workload, cause: str, avoided: Set[str] = frozenset()) -> bool:
        state, mark = self._state, self._state.mark()
        if self.placer.has_room(job):
            evict(state, state.members(job.id)[0], cause)
            if self._reserve_elsewhere([job], avoided):
                return True
            state.roll_back(mark)
        return False

    def _reserve_elsewhere(
        self, leaving: Sequence[Workload], avoided: Set[str] = frozenset()
    ) -> bool:
        """Find where jobs that have been told to stop would all start again."""
        state, mark, found = self._state, self._state.mark(), list[list[Placement]]()
        for job in leaving:
            # A stand-in, because the job's own members still count as its gang.
            twin = state.put(replace(job, id=f"{job.id} moved", attempt=job.attempt + 1, array=""))
            size, headroom = job.spec.nodes.min, Headroom(state, twin, planned=True)
            withheld = self._scheduler.reservations.withheld_from(Claim(twin, size))
            if placements := self.placer.find(
                twin, size, 0, withheld.nodes.union(avoided), headroom
            ):
                allocate(state, twin, placements, Stage.NOMINATED)
                found.append(placements)
        state.roll_back(mark)
        if len(found) < len(leaving):
            return False
        for job, placements in zip(leaving, found, strict=True):
            nodes = frozenset(placement.node for placement in placements)
            self._under_way[job.id] = Reservation(job, state.now, nodes=nodes, devices=placements)
        return True


class _MigrationPolicy(PreemptionPolicy):
    """Any one-node job that is not of a higher priority may be moved, since it keeps running."""

    def __init__(self, owner: Migrations, state: ClusterState, claim: Claim, charge: Charge):
        super().__init__(state, claim, charge)
        self._migrations = owner

    def considers(self, alike: VictimClass) -> bool:
        smaller = alike.gang_milli <= self.claimant.gang_milli // self.claimant.spec.nodes.min
        return alike.preemptible and alike.priority <= self.priority and smaller

    def allows(self, allocation: Allocation) -> bool:
        other = self.state.workloads[allocation.workload]
        return (
            not other.is_service
            and priority_of(other) <= self.priority
            and allocation.stage is Stage.RUNNING
            and other.spec.nodes.max == 1
            and self._migrations.may_move(other)
            and self._migrations.placer.has_room_with_data(other)
        )

    def entitlement_for(self, victims: Sequence[Victim]) -> Entitlement | None:
        jobs = [self.state.workloads[victim.allocation.workload] for victim in victims]
        return Entitlement.NONE if self._migrations.is_within_budget(jobs) else None

    def ladder(self, allocation: Allocation) -> list[Victim]:
        return [super().ladder(allocation)[-1]._replace(rung=Rung.MOVE)]
