"""What happens when a wait runs out. A late rung falls to the next."""

from collections.abc import Callable

from msgspec.structs import replace

from tidelane.core.lifecycle.binding import withdraw
from tidelane.core.lifecycle.completion import end, fail_replica
from tidelane.core.lifecycle.transitions import evict, transition
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Allocation, Node, Workload
from tidelane.model.states import (
    LEAVING,
    NOMINATED,
    STAGE_RESOURCES,
    STUCK_WITH,
    Stage,
    WorkloadState,
)
from tidelane.model.units import roughly

MAX_WOKEN_PER_STEP = 512
"""The jobs of an array share their begin time. Those left over are due in the next step."""


def expire(state: ClusterState, reopen: Callable[[ClusterState, Node], None]) -> None:
    woken = 0
    while woken < MAX_WOKEN_PER_STEP and (record := state.pop_due()):
        if isinstance(record, Allocation):
            _allocation_late(state, record)
        elif isinstance(record, Workload):
            state.put(replace(record, not_before_ns=0))
            woken += 1
        elif isinstance(record, Node):
            reopen(state, record)


def _allocation_late(state: ClusterState, allocation: Allocation) -> None:
    workload = state.workloads[allocation.workload]
    waited = roughly(state.now - allocation.since_ns)
    if allocation.ends_ns <= state.now:
        note = f"reached its time limit of {roughly(workload.job.max_duration or 0)}"
        end(state, replace(workload, timed_out=True), WorkloadState.FAILED, note)
    elif allocation.stage in NOMINATED:
        withdraw(state, allocation)
    elif allocation.stage in LEAVING:
        transition(
            state, allocation, STUCK_WITH[STAGE_RESOURCES[allocation.stage].now], allocation.cause
        )
    elif allocation.stage is Stage.STARTING and workload.is_service:
        note = f"replica {allocation.rank} was not ready after {waited}"
        evict(state, allocation, note)
        fail_replica(state, workload, note, allocation)
    else:
        evict(state, allocation, f"still {allocation.stage} after {waited}")
