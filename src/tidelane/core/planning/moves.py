"""Moving running jobs, which is an eviction with the room at the other end made sure of."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from tidelane.core.orders import Seat, allocate, evict
from tidelane.core.placement.index import Indexes
from tidelane.core.placement.search import find_seats, rooms_for
from tidelane.core.planning.claims import start_in
from tidelane.core.planning.contest import secure
from tidelane.core.planning.holdings import Holdings, Party
from tidelane.core.planning.preemption import make_room
from tidelane.core.planning.rights import UNTOUCHED, Rights
from tidelane.core.planning.victims import Rung, Victim
from tidelane.core.quota.allowance import embargo_on, gpu_milli
from tidelane.core.quota.queues import Queues
from tidelane.core.state.state import State
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STUCK_WITH, Stage
from tidelane.model.units import HOUR, NEVER

DEFRAGMENT_TRIES = 4


class Moves:
    """Not journaled: after a restart a moving job takes its turn like any other."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._under_way: dict[str, tuple[int, Sequence[Seat]]] = {}
        """The attempt that is leaving, and the seats that are kept for the next."""
        self._recent: dict[str, dict[str, int]] = {}
        """By queue, when each job was moved within the last hour."""

    def kept_nodes(self) -> frozenset[str]:
        return frozenset(seat.node for _, seats in self._under_way.values() for seat in seats)

    def complete(self) -> None:
        """Seat the jobs that have left, ahead of everyone."""
        state = self._state
        for id_, (attempt, seats) in list(self._under_way.items()):
            if id_ in state.waiting.request_by_id:
                start_in(state, state.workloads[id_], range(len(seats)), seats)
            if not self._is_leaving(id_, attempt):
                del self._under_way[id_]

    def left_for(self, queue: str) -> int:
        """How many more of a queue's jobs may be moved now."""
        recent = self._recent.get(queue, {})
        for id_ in [id_ for id_, at_ns in recent.items() if at_ns + HOUR <= self._state.now]:
            del recent[id_]
        return self._state.part(Queues)[queue].spec.moves_per_hour - len(recent)

    def may_move(self, job: Workload) -> bool:
        queue = job.spec.queue
        if job.spec.preemption == "never" or self.left_for(queue) <= 0:
            return False
        return job.id not in self._recent.get(queue, ())

    def begin(self, job: Workload, seats: Sequence[Seat], counted: bool = True) -> None:
        self._under_way[job.id] = job.attempt, seats
        if counted:
            self._recent.setdefault(job.spec.queue, {})[job.id] = self._state.now

    def _is_leaving(self, id_: str, attempt: int) -> bool:
        job, members = self._state.workloads.get(id_), self._state.members(id_)
        if job is None or job.outcome or job.attempt != attempt:
            return False
        return all(member.stage not in STUCK_WITH.values() for member in members)


def move_job(
    state: State, job: Workload, cause: str, barred: Collection[str], counted: bool = True
) -> bool:
    """Move a job if it fits elsewhere as things are."""
    if not state.part(Indexes)[job.shape.selector].holds(job.shape) or embargo_on(state, job):
        return False
    mark = state.mark()
    evict(state, state.members(job.id)[0], cause)
    if (seats := _seats_elsewhere(state, [job], barred)) is None:
        state.roll_back(mark)
        return False
    state.part(Moves).begin(job, seats[0], counted)
    return True


class Rearranging(Rights):
    """Any small job that is not of a higher rank may be moved, whatever its queue is owed."""

    def might_displace_anyone(self) -> bool:
        return True

    def over_party(self, party: Party) -> bool:
        smaller = party.width_milli <= gpu_milli(self.claimant, 1)
        return party.preemptible and party.rank <= self.rank and smaller

    def over(self, allocation: Allocation, taken: Mapping[str, int] = UNTOUCHED) -> int:
        state = self.state
        other = state.workloads[allocation.workload]
        movable = (
            not other.is_service
            and (other.spec.tier == "online", other.spec.priority) <= self.rank
            and allocation.stage is Stage.RUNNING
            and other.job.nodes.most == 1
            and state.part(Moves).may_move(other)
            and state.part(Indexes)[other.shape.selector].holds(other.shape)
            and not embargo_on(state, other)
        )
        return NEVER if movable else 0

    def ladder(self, allocation: Allocation) -> list[Victim]:
        return [super().ladder(allocation)[-1]._replace(rung=Rung.MOVE)]

    def overreaches(self, victims: Sequence[Victim]) -> bool:
        jobs = (self.state.workloads[victim.allocation.workload] for victim in victims)
        by_queue = Counter(job.spec.queue for job in jobs)
        return any(n > self.state.part(Moves).left_for(queue) for queue, n in by_queue.items())


def defragment(state: State, job: Workload, barred: Collection[str]) -> bool:
    """Start a job for which enough GPUs are free, but not together."""
    index = state.part(Indexes)[()]
    index.refresh()
    if not 0 < gpu_milli(job) <= index.free_milli:
        return False
    rights, count, mark = Rearranging(state, job), job.job.nodes.least, state.mark()
    queues = {party.queue for party in state.part(Holdings).parties() if rights.over_party(party)}
    budget = sum(max(state.part(Moves).left_for(queue), 0) for queue in queues)
    if count - len(list(islice(rooms_for(state, job, barred), count))) > budget:
        return False
    tried = set(barred)
    for _ in range(DEFRAGMENT_TRIES if count == 1 else 1):
        if (outcome := make_room(rights, count, tried)) is None:
            return False
        allocate(state, job, range(count), outcome.seats, Stage.RESERVED)
        moved = [state.workloads[victim.allocation.workload] for victim in outcome.victims]
        moved.sort(key=gpu_milli, reverse=True)
        homes = (
            None if rights.overreaches(outcome.victims) else _seats_elsewhere(state, moved, barred)
        )
        if homes is not None and secure(state, job):
            for other, seats in zip(moved, homes, strict=True):
                state.part(Moves).begin(other, seats)
            return True
        tried.update(victim.allocation.node for victim in outcome.victims)
        state.roll_back(mark)
    return False


def _seats_elsewhere(
    state: State, leaving: Sequence[Workload], barred: Collection[str]
) -> list[list[Seat]] | None:
    """Where jobs that have been told to leave would all start again. It changes nothing."""
    mark, homes = state.mark(), []
    for job in leaving:
        # A stand-in, because the job's own members still count as its gang.
        double = state.put(replace(job, id=f"{job.id} moved", attempt=job.attempt + 1, array=""))
        count = job.job.nodes.least
        if seats := find_seats(state, double, count, barred, planned_quota=True):
            allocate(state, double, range(count), seats, Stage.RESERVED)
            homes.append(seats)
    state.roll_back(mark)
    return homes if len(homes) == len(leaving) else None
