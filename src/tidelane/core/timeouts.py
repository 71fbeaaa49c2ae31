"""What happens when a wait runs out. A late rung falls to the next."""

from msgspec.structs import replace

from tidelane.core.endings import end, fail_replica
from tidelane.core.orders import evict, move, stop
from tidelane.core.planning.promises import withdraw
from tidelane.core.state.state import State
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import AWAITING_ROOM, LEAVING, STUCK_WITH, TERMS, Stage, WorkloadState
from tidelane.model.units import roughly


def expire(state: State) -> None:
    while record := state.pop_due():
        if isinstance(record, Allocation):
            _allocation_late(state, record)
        elif isinstance(record, Workload) and record.finished_ns is None:
            state.put(replace(record, not_before_ns=0))
        else:
            state.drop(record)


def _allocation_late(state: State, allocation: Allocation) -> None:
    workload = state.workloads[allocation.workload]
    waited = roughly(state.now - allocation.since_ns)
    if allocation.ends_ns <= state.now:
        note = f"reached its time limit of {roughly(workload.job.max_duration or 0)}"
        end(state, workload, WorkloadState.FAILED, note)
    elif allocation.stage in AWAITING_ROOM:
        withdraw(state, allocation)
    elif allocation.stage in LEAVING:
        move(state, allocation, STUCK_WITH[TERMS[allocation.stage].now], allocation.cause)
    elif allocation.stage is Stage.STARTING and workload.is_service:
        note = f"replica {allocation.rank} was not ready after {waited}"
        stop(state, allocation, note)
        fail_replica(state, workload, note)
    else:
        evict(state, allocation, f"still {allocation.stage} after {waited}")
