"""One round over the jobs that want room, best first."""

from heapq import heapify, heappop, heappush

from tidelane.core.planning.backfill import Reservation, reserve
from tidelane.core.planning.claims import recall, start
from tidelane.core.state.state import State
from tidelane.core.state.waiting import rank_of
from tidelane.model.records import Workload
from tidelane.model.states import SET_ASIDE

BACKFILL_DEPTH = 32


def schedule_jobs(state: State) -> None:
    if not state.changes:
        return
    firsts = [line[0][1] for line in state.waiting.lines.values()]
    parked = [id_ for id_ in state.set_aside.groups if id_ not in state.services]
    turns = [_turn(state.workloads[id_]) for id_ in firsts + parked]
    heapify(turns)
    reservation: Reservation | None = None
    while turns:
        job = state.workloads[heappop(turns)[-1]]
        request = state.waiting.request_by_id.get(job.id)
        if request is None:
            members = state.members(job.id)
            if members and not job.held and all(m.stage in SET_ASIDE for m in members):
                recall(state, members)
        elif _start_one_of(state, state.waiting.lines[request], reservation):
            if line := state.waiting.lines.get(request):
                heappush(turns, _turn(state.workloads[line[0][1]]))
        elif reservation is None:
            reservation = reserve(state, job)


def _turn(job: Workload) -> tuple[bool, int, int, str]:
    online, priority = rank_of(job)
    return not online, -priority, job.number, job.id


def _start_one_of(state: State, line: list[tuple[int, str]], kept: Reservation | None) -> bool:
    """The first of a line, or else the first that ends in time to use the nodes that are kept."""
    tried: list[set[str]] = []
    for _, id_ in line[: BACKFILL_DEPTH if kept else 1]:
        job = state.workloads[id_]
        barred = kept.barred_for(job, state.now) if kept else set()
        if barred not in tried:
            if start(state, job, range(job.job.nodes.least), barred):
                return True
            tried.append(barred)
    return False
