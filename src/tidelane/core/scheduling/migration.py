"""Moving running jobs, which is an eviction with the room at the other end made sure of."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from tidelane.core.lifecycle.transitions import Placement, allocate, evict
from tidelane.core.placement.search import feasible_nodes, find_placements
from tidelane.core.preemption.cost import Rung, Victim
from tidelane.core.preemption.policy import UNTOUCHED, PreemptionPolicy
from tidelane.core.preemption.search import make_room
from tidelane.core.preemption.victim_index import VictimClass
from tidelane.core.quota.limits import admission_hold_on, gpu_milli
from tidelane.core.scheduling.attempt import start_in
from tidelane.core.scheduling.lookahead import secure
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STUCK_WITH, Stage
from tidelane.model.units import HOUR, NEVER

DEFRAGMENT_TRIES = 4


class Migrations:
    """Not journaled: after a restart a moving job takes its turn like any other."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._under_way: dict[str, tuple[int, Sequence[Placement]]] = {}
        """The attempt that is leaving, and the seats that are kept for the next."""
        self._recent: dict[str, dict[str, int]] = {}
        """By queue, when each job was moved within the last hour."""

    def kept_nodes(self) -> frozenset[str]:
        return frozenset(
            placement.node for _, placements in self._under_way.values() for placement in placements
        )

    def complete(self) -> None:
        """Seat the jobs that have left, ahead of everyone."""
        state = self._state
        for id_, (attempt, placements) in list(self._under_way.items()):
            if id_ in state.pending.key_by_id:
                start_in(state, state.workloads[id_], range(len(placements)), placements)
            if not self._is_leaving(id_, attempt):
                del self._under_way[id_]

    def left_for(self, queue: str) -> int:
        """How many more of a queue's jobs may be moved now."""
        recent = self._recent.get(queue, {})
        for id_ in [id_ for id_, at_ns in recent.items() if at_ns + HOUR <= self._state.now]:
            del recent[id_]
        return self._state.queues[queue].spec.moves_per_hour - len(recent)

    def may_move(self, job: Workload) -> bool:
        queue = job.spec.queue
        if job.spec.preemption == "never" or self.left_for(queue) <= 0:
            return False
        return job.id not in self._recent.get(queue, ())

    def begin(self, job: Workload, placements: Sequence[Placement], counted: bool = True) -> None:
        self._under_way[job.id] = job.attempt, placements
        if counted:
            self._recent.setdefault(job.spec.queue, {})[job.id] = self._state.now

    def _is_leaving(self, id_: str, attempt: int) -> bool:
        job, members = self._state.workloads.get(id_), self._state.members(id_)
        if job is None or job.outcome or job.attempt != attempt:
            return False
        return all(member.stage not in STUCK_WITH.values() for member in members)


def move_job(
    state: ClusterState, job: Workload, cause: str, excluded: Collection[str], counted: bool = True
) -> bool:
    """Move a job if it fits elsewhere as things are."""
    if not state.node_indexes[job.shape.selector].holds(job.shape) or admission_hold_on(state, job):
        return False
    mark = state.mark()
    evict(state, state.members(job.id)[0], cause)
    if (placements := _seats_elsewhere(state, [job], excluded)) is None:
        state.roll_back(mark)
        return False
    state.migrations.begin(job, placements[0], counted)
    return True


class Rearranging(PreemptionPolicy):
    """Any small job that is not of a higher rank may be moved, whatever its queue is owed."""

    def might_displace_anyone(self) -> bool:
        return True

    def over_party(self, party: VictimClass) -> bool:
        smaller = party.width_milli <= gpu_milli(self.claimant, 1)
        return party.preemptible and party.rank <= self.rank and smaller

    def over(self, allocation: Allocation, taken: Mapping[str, int] = UNTOUCHED) -> int:
        state = self.state
        other = state.workloads[allocation.workload]
        movable = (
            not other.is_service
            and (other.spec.tier == "online", other.spec.priority) <= self.rank
            and allocation.stage is Stage.RUNNING
            and other.job.nodes.max == 1
            and state.migrations.may_move(other)
            and state.node_indexes[other.shape.selector].holds(other.shape)
            and not admission_hold_on(state, other)
        )
        return NEVER if movable else 0

    def ladder(self, allocation: Allocation) -> list[Victim]:
        return [super().ladder(allocation)[-1]._replace(rung=Rung.MOVE)]

    def overreaches(self, victims: Sequence[Victim]) -> bool:
        jobs = (self.state.workloads[victim.allocation.workload] for victim in victims)
        by_queue = Counter(job.spec.queue for job in jobs)
        return any(n > self.state.migrations.left_for(queue) for queue, n in by_queue.items())


def defragment(state: ClusterState, job: Workload, excluded: Collection[str]) -> bool:
    """Start a job for which enough GPUs are free, but not together."""
    index = state.node_indexes[()]
    index.refresh()
    if not 0 < gpu_milli(job) <= index.free_milli:
        return False
    rights, count, mark = Rearranging(state, job), job.job.nodes.min, state.mark()
    queues = {party.queue for party in state.victim_index.parties() if rights.over_party(party)}
    budget = sum(max(state.migrations.left_for(queue), 0) for queue in queues)
    if count - len(list(islice(feasible_nodes(state, job, excluded), count))) > budget:
        return False
    tried = set(excluded)
    for _ in range(DEFRAGMENT_TRIES if count == 1 else 1):
        if (outcome := make_room(rights, count, tried)) is None:
            return False
        allocate(state, job, range(count), outcome.placements, Stage.NOMINATED)
        moved = [state.workloads[victim.allocation.workload] for victim in outcome.victims]
        moved.sort(key=gpu_milli, reverse=True)
        homes = (
            None
            if rights.overreaches(outcome.victims)
            else _seats_elsewhere(state, moved, excluded)
        )
        if homes is not None and secure(state, job):
            for other, placements in zip(moved, homes, strict=True):
                state.migrations.begin(other, placements)
            return True
        tried.update(victim.allocation.node for victim in outcome.victims)
        state.roll_back(mark)
    return False


def _seats_elsewhere(
    state: ClusterState, leaving: Sequence[Workload], excluded: Collection[str]
) -> list[list[Placement]] | None:
    """Where jobs that have been told to leave would all start again. It changes nothing."""
    mark, homes = state.mark(), []
    for job in leaving:
        # A stand-in, because the job's own members still count as its gang.
        double = state.put(replace(job, id=f"{job.id} moved", attempt=job.attempt + 1, array=""))
        count = job.job.nodes.min
        if placements := find_placements(state, double, count, excluded, planned_quota=True):
            allocate(state, double, range(count), placements, Stage.NOMINATED)
            homes.append(placements)
    state.roll_back(mark)
    return homes if len(homes) == len(leaving) else None
