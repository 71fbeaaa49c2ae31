"""Bringing an array's jobs into line with its template, and keeping its limit on parallel jobs.

Each function that takes a `limit` deals with that many jobs at most, and returns how many it did.
"""

from msgspec.structs import replace

from tidelane.core.lifecycle.completion import end
from tidelane.core.lifecycle.holds import set_held
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import JobArray, Workload


def begin_sweep(state: ClusterState, array: JobArray, template: Workload) -> None:
    state.put(replace(array, template=template, swept=0))


def dequeue_unswept(state: ClusterState) -> None:
    """So that no job of a cancelled or paused array starts before the sweep has reached it."""
    for id_ in state.dependencies.new_sweeps:
        if (array := state.arrays.get(id_)) and array.swept < array.size:
            first = array.template.number
            state.pending.discard_numbers(range(first + array.swept, first + array.size))
            state.needs_scheduling = True
    state.dependencies.new_sweeps.clear()


def sweep(state: ClusterState, array: JobArray, limit: int) -> int:
    template = array.template
    # Placed jobs go first, since they are the ones that hold GPUs.
    placed = [] if array.swept else state.placed_jobs(array.id)
    urgent = [job for job in placed if _differs(job, template)][:limit]
    places = range(array.swept, min(array.swept + limit - len(urgent), array.size))
    state.put(replace(array, swept=places.stop, made=max(array.made, places.stop)))
    for job in urgent:
        _bring_into_line(state, job, template)
    for place in places:
        new = array.job_at(place)
        if known := state.workloads.get(new.id):
            _bring_into_line(state, known, template)
        elif place >= array.made:
            _bring_into_line(state, create(state, new), template)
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


def _differs(job: Workload, template: Workload) -> bool:
    return job.outcome is None and (template.outcome is not None or job.held != template.held)


def _bring_into_line(state: ClusterState, job: Workload, template: Workload) -> None:
    if template.outcome:
        end(state, job, template.outcome, template.note)
    elif _differs(job, template):
        set_held(state, job, template.held)
    elif not state.is_placed(job.id):
        state.queue_if_ready(job)
