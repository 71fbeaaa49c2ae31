"""Work that grows with the number of jobs, done a slice in each step so that no step is long.

While any is left, the engine asks for its next step at once.
"""

from tidelane.core.lifecycle.arrays import dequeue_unswept, sweep, unthrottle
from tidelane.core.lifecycle.dependencies import settle, settleable
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import JobArray, Workload

MAX_JOBS_PER_STEP = 64
MAX_FORGOTTEN_PER_STEP = 512
BYTES_PER_JOB = 4096
"""A job that takes more than this to store counts as several."""
BYTES_PER_DEPENDENCY = 64


def work_off_backlog(state: ClusterState) -> None:
    """Its entries take turns, so that a small array does not wait for a large one."""
    dequeue_unswept(state)
    backlog, budget = state.dependencies.backlog, MAX_JOBS_PER_STEP
    while backlog and budget > 0:
        share = max(budget // len(backlog), 1)
        id_, _ = backlog.popitem(last=False)
        if spent := _settle_dependents(state, id_, share) or _advance_array(state, id_, share):
            backlog[id_] = None
        budget -= max(spent, 1)
    if not backlog:  # Until then, a job may have yet to learn how one of these ended.
        state.forget_finished(MAX_FORGOTTEN_PER_STEP)


def _settle_dependents(state: ClusterState, id_: str, budget: int) -> int:
    spent = 0
    if awaited := state.submitted(id_):
        for dependent in settleable(state, awaited, budget):
            waiter = state.workloads[dependent]
            settle(state, waiter, awaited)
            if (spent := spent + _cost(waiter)) >= budget:
                break
    return spent


def _advance_array(state: ClusterState, id_: str, budget: int) -> int:
    if not isinstance(array := state.submitted(id_), JobArray):
        return 0
    cost = _cost(array.template)
    limit = max(budget // cost, 1)
    return cost * (unthrottle(state, array, limit) or sweep(state, array, limit))


def _cost(job: Workload) -> int:
    size = len(job.spec.as_json) + len(job.waits_for) * BYTES_PER_DEPENDENCY
    return 1 + size // BYTES_PER_JOB
