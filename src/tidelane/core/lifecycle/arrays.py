"""Bringing an array's jobs into line with its template, and keeping its limit on parallel jobs.

Each function that takes a `limit` deals with that many jobs at most, and returns how many it did.
"""

from typing import Any

from msgspec.structs import replace

from tidelane.core.lifecycle.completion import end
from tidelane.core.lifecycle.edits import BEGIN, TERMS, has_started
from tidelane.core.lifecycle.holds import put_hold, set_held
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import JobArray, Workload


def begin_sweep(state: ClusterState, array: JobArray, template: Workload, *carried: str) -> None:
    """It also carries what a sweep that it cuts short has yet to bring."""
    left_over = array.carried if array.swept < array.size else ()
    carried = tuple(dict.fromkeys((*left_over, *carried)))
    state.put(replace(array, template=template, swept=0, carried=carried))


def dequeue_unswept(state: ClusterState) -> None:
    """So that no job of a cancelled or paused array starts before the sweep has reached it."""
    for id_ in state.dependencies.new_sweeps:
        if (array := state.arrays.get(id_)) and array.swept < array.size:
            first = array.template.number
            state.pending.discard_numbers(range(first + array.swept, first + array.size))
            state.needs_scheduling = True
    state.dependencies.new_sweeps.clear()


def sweep(state: ClusterState, array: JobArray, limit: int) -> int:
    # Placed jobs go first, since they are the ones that hold GPUs.
    placed = [] if array.swept else state.placed_jobs(array.id)
    urgent = [job for job in placed if _differs(state, job, array)][:limit]
    places = range(array.swept, min(array.swept + limit - len(urgent), array.size))
    state.put(replace(array, swept=places.stop, made=max(array.made, places.stop)))
    for job in urgent:
        _bring_into_line(state, job, array)
    for place in places:
        new = array.job_at(place)
        if known := state.workloads.get(new.id):
            _bring_into_line(state, known, array)
        elif place >= array.made:
            _bring_into_line(state, create(state, new), array)
    return len(urgent) + len(places)


def unthrottle(state: ClusterState, array: JobArray, limit: int) -> int:
    index, parallel = state.dependencies, array.template.job.array_parallel
    if array.template.outcome or array.made < parallel:
        return 0
    admitted = len(index.unfinished[array.id]) - len(index.throttled[array.id])
    turns = index.throttled.first(array.id, max(min(parallel - admitted, limit), 0))
    for id_ in turns:
        state.put(replace(state.workloads[id_], throttled=False))
    return len(turns)


def create(state: ClusterState, workload: Workload) -> Workload:
    state.timeline.append(
        TimelineEvent(workload.submitted_ns, EventReason.SUBMITTED, workload.id, workload.name)
    )
    return state.put(workload)


def unmade_job(state: ClusterState, id_: str) -> Workload | None:
    """The job of that id as it will be, if the sweep of its array has yet to make it."""
    array = state.arrays.get(id_.rpartition(".")[0])
    return array.unmade(id_) if array else None


def _differs(state: ClusterState, job: Workload, array: JobArray) -> bool:
    ends = array.template.outcome is not None
    return job.outcome is None and (ends or bool(_changes(state, job, array)))


def _changes(state: ClusterState, job: Workload, array: JobArray) -> dict[str, Any]:
    """A job that has started was edited at once, if it could be."""
    fixed = (*TERMS, *BEGIN) if has_started(state, job) else ()
    wanted = ((name, getattr(array.template, name)) for name in array.carried if name not in fixed)
    return {name: value for name, value in wanted if getattr(job, name) != value}


def _bring_into_line(state: ClusterState, job: Workload, array: JobArray) -> None:
    template = array.template
    if template.outcome:
        end(state, job, template.outcome, template.note)
    elif job.outcome is None and (changes := _changes(state, job, array)):
        put_hold(state, replace(job, **changes))
        if "held" in changes:
            set_held(state, state.workloads[job.id], template.held)
    elif not state.is_placed(job.id):
        state.queue_if_ready(job)
