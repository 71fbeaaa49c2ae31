"""Making the records of a new workload: its array and its dependencies."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from tidelane.core.lifecycle.completion import end, settle_dependency
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Apply, Submission
from tidelane.model.records import Dependency, Workload
from tidelane.model.shape import shape_of
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec

_NEEDS: dict[str, Literal["success", "failure", "end"]] = {
    "after": "success",
    "after_any": "end",
    "after_failure": "failure",
}


def with_id(state: ClusterState, event: Apply, id_: str) -> list[Workload]:
    """The workload of that id, or the jobs of the array of that id."""
    known = {w.id: w for w in event.history if id_ in (w.id, w.array)}
    live = [id_] if id_ in state.workloads else state.arrays[id_]
    return list((known | {each: state.workloads[each] for each in live}).values())


def latest(state: ClusterState, event: Apply, name: str) -> list[Workload]:
    """The caller's newest workload of a name: one record, or all those of an array."""
    named = {w.id: w for w in event.history if (w.owner, w.spec.name) == (event.owner, name)}
    named |= {id_: state.workloads[id_] for id_ in state.by_name[event.owner, name]}
    newest = max(named.values(), key=lambda w: (w.submitted_ns, w.number), default=None)
    if newest is None or not newest.array:
        return [newest] if newest else []
    return sorted((w for w in named.values() if w.array == newest.array), key=lambda w: w.number)


def submit(
    state: ClusterState, event: Apply, submission: Submission, behind: Sequence[str] = ()
) -> None:
    """`behind` names attempts that it replaces, which must be gone before it starts."""
    spec = submission.spec
    assert isinstance(spec, WorkloadSpec)
    job = spec if isinstance(spec, JobSpec) else None
    awaited = _awaited(state, event, job) if job else []
    template = Workload(
        id=submission.id,
        name=spec.name,
        owner=event.owner,
        spec=spec,
        shape=shape_of(spec),
        number=0,
        submitted_ns=state.now,
        start_on=submission.start_on,
        by_admin=event.admin,
        ad_hoc=event.always_new,
        waits_for=tuple(d for d, _ in awaited) + tuple(Dependency(w, "end") for w in behind if job),
    )
    for workload in _elements(template, job) if job and job.array else [template]:
        workload = replace(workload, number=state.last_number + 1)
        for _, other in awaited:
            if other.finished_ns is not None and workload.outcome is None:
                workload = settle_dependency(workload, other)
        state.timeline.append(
            TimelineEvent(state.now, EventReason.SUBMITTED, workload.id, workload.name)
        )
        stored = state.put(replace(workload, outcome=None))
        if workload.outcome:
            end(state, stored, workload.outcome, workload.note)


def _elements(template: Workload, job: JobSpec) -> list[Workload]:
    """A limit on parallel jobs chains them into that many lanes."""
    elements: list[Workload] = []
    for place, index in enumerate(job.array_indexes()):
        waits_for = template.waits_for
        if job.array_parallel and place >= job.array_parallel:
            waits_for += (Dependency(elements[place - job.array_parallel].id, "end"),)
        elements.append(
            replace(
                template,
                id=f"{template.id}.{index}",
                name=f"{template.name}.{index}",
                array=template.id,
                array_index=index,
                waits_for=waits_for,
            )
        )
    return elements


def _awaited(state: ClusterState, event: Apply, job: JobSpec) -> list[tuple[Dependency, Workload]]:
    awaited = []
    for field, needs in _NEEDS.items():
        for name in getattr(job, field):
            others = with_id(state, event, name) or latest(state, event, name)
            if not others or others[0].is_service:
                message = f'you have no job "{name}". Submit it first, or put it above this one.'
                raise Refused(Problem(message, field))
            awaited += [(Dependency(other.id, needs), other) for other in others]
    return awaited
