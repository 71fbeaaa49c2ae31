"""What the end of a job or an array means for the jobs that wait for it."""

from msgspec.structs import replace

from tidelane.core.lifecycle.completion import end
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import JobArray, Submitted, Workload
from tidelane.model.states import WorkloadState


def settleable(state: ClusterState, awaited: Submitted, limit: int) -> list[str]:
    """Up to `limit` of the jobs that need wait for it no longer."""
    if awaited.finished_ns is not None:
        return state.dependencies.dependents.first(awaited.id, limit)
    if _failure_of(awaited):
        return state.dependencies.needing_success.first(awaited.id, limit)
    return []


def settle(state: ClusterState, waiter: Workload, awaited: Submitted) -> None:
    after = settled(waiter, awaited)
    if after.outcome:
        end(state, waiter, after.outcome, after.note)
    else:
        state.put(after)


def settled(waiter: Workload, awaited: Submitted) -> Workload:
    """The waiter with one dependency less, or cancelled if it can never be met, or as it was."""
    needs = {d.needs for d in waiter.waits_for if d.workload == awaited.id}
    failure = _failure_of(awaited)
    if failure and "success" in needs:
        return _cancelled(waiter, failure)
    if awaited.finished_ns is None:
        return waiter
    rest = tuple(d for d in waiter.waits_for if d.workload != awaited.id)
    if "failure" in needs and isinstance(awaited, Workload) and awaited.array:
        # Where the jobs of an array are awaited one by one, the failure of any is enough.
        siblings = f"{awaited.array}."
        others = {d for d in rest if d.needs == "failure" and d.workload.startswith(siblings)}
        if failure:
            rest = tuple(replace(d, needs="end") if d in others else d for d in rest)
        elif others:
            needs.remove("failure")
    if "failure" in needs and not failure and (success := _result_of(awaited)):
        return _cancelled(waiter, success)
    return replace(waiter, waits_for=rest)


def _result_of(awaited: Submitted) -> Workload | None:
    if isinstance(awaited, JobArray):
        return awaited.result
    return None if awaited.finished_ns is None else awaited


def _failure_of(awaited: Submitted) -> Workload | None:
    result = _result_of(awaited)
    return result if result and result.outcome is not WorkloadState.SUCCEEDED else None


def _cancelled(waiter: Workload, cause: Workload) -> Workload:
    note = f"it depended on {cause.name}, which ended as {cause.outcome}"
    return replace(waiter, outcome=WorkloadState.CANCELLED, note=note, waits_for=())
