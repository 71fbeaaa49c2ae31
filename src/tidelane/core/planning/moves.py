"""Moving running jobs, which is an eviction with the room at the other end made sure of."""

from collections import deque
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from tidelane.core.orders import Seat, allocate, evict
from tidelane.core.placement.index import Indexes
from tidelane.core.placement.search import find_seats
from tidelane.core.planning.claims import start_in
from tidelane.core.planning.holdings import Party
from tidelane.core.planning.preemption import make_room
from tidelane.core.planning.rights import Rights
from tidelane.core.planning.victims import Victim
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
        self._recent: dict[str, deque[tuple[int, str]]] = {}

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

    def budget(self, job: Workload) -> int:
        """How many more jobs of its queue may be moved now; none if it has just been moved."""
        state = self._state
        recent = self._recent.get(job.spec.queue, deque())
        while recent and recent[0][0] + HOUR <= state.now:
            recent.popleft()
        if job.spec.preemption == "never" or any(id_ == job.id for _, id_ in recent):
            return 0
        return state.part(Queues)[job.spec.queue].spec.moves_per_hour - len(recent)

    def begin(self, job: Workload, seats: Sequence[Seat], counted: bool = True) -> None:
        self._under_way[job.id] = job.attempt, seats
        if counted:
            self._recent.setdefault(job.spec.queue, deque()).append((self._state.now, job.id))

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

    def over(self, allocation: Allocation) -> int:
        state = self.state
        other = state.workloads[allocation.workload]
        movable = (
            not other.is_service
            and (other.spec.tier == "online", other.spec.priority) <= self.rank
            and allocation.stage is Stage.RUNNING
            and other.job.nodes.most == 1
            and state.part(Moves).budget(other) > 0
            and state.part(Indexes)[other.shape.selector].holds(other.shape)
            and not embargo_on(state, other)
        )
        return NEVER if movable else 0

    def ladder(self, allocation: Allocation) -> list[Victim]:
        return super().ladder(allocation)[-1:]

    def overreaches(self, victims: Sequence[Victim]) -> bool:
        jobs = [self.state.workloads[victim.allocation.workload] for victim in victims]
        queues = [job.spec.queue for job in jobs]
        moves = self.state.part(Moves)
        return any(queues.count(job.spec.queue) > moves.budget(job) for job in jobs)


def defragment(state: State, job: Workload, barred: Collection[str]) -> bool:
    """Start a job for which enough GPUs are free, but not together."""
    index = state.part(Indexes)[()]
    index.refresh()
    if not 0 < gpu_milli(job) <= index.free_milli:
        return False
    rights, count, mark = Rearranging(state, job), job.job.nodes.least, state.mark()
    tried = set(barred)
    for _ in range(DEFRAGMENT_TRIES):
        if (outcome := make_room(rights, count, tried)) is None:
            return False
        allocate(state, job, range(count), outcome.seats, Stage.RESERVED)
        moved = [state.workloads[victim.allocation.workload] for victim in outcome.victims]
        moved.sort(key=gpu_milli, reverse=True)
        homes = (
            None if rights.overreaches(outcome.victims) else _seats_elsewhere(state, moved, barred)
        )
        if homes is not None:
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
