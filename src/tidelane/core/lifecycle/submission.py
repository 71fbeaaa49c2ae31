"""Finding, submitting and cancelling what a user names: one workload, or a whole array."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from tidelane.core.lifecycle.arrays import begin_sweep, create, unmade_job
from tidelane.core.lifecycle.completion import end
from tidelane.core.lifecycle.dependencies import settled
from tidelane.core.lifecycle.edits import edits_between
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Apply, Submission
from tidelane.model.records import Dependency, JobArray, Submitted, Workload, template_of
from tidelane.model.shape import Shape
from tidelane.model.specs.workloads import JobSpec, WorkloadSpec
from tidelane.model.states import WorkloadState

_NEEDS: dict[str, Literal["success", "failure", "end"]] = {
    "after": "success",
    "after_any": "end",
    "after_failure": "failure",
}


def find(state: ClusterState, id_: str, history: Sequence[Submitted] = ()) -> Submitted | None:
    """A job of an array that has yet to be made is made now, out of turn."""
    if found := state.submitted(id_):
        return found
    if unmade := unmade_job(state, id_):
        return create(state, unmade)
    return next((each for each in history if each.id == id_), None) if history else None


def latest(state: ClusterState, event: Apply, name: str) -> Submitted | None:
    """The caller's newest workload or array of a name."""
    past = (w for w in map(template_of, event.history) if (w.owner, w.name) == (event.owner, name))
    live = newest_named(state, event.owner, name)
    named = [*past, template_of(live)] if live else past
    newest = max(named, key=lambda w: (w.submitted_ns, w.number), default=None)
    return find(state, newest.id, event.history) if newest else None


def newest_named(state: ClusterState, owner: str, name: str) -> Submitted | None:
    named = state.by_name.groups.get((owner, name))
    return state.submitted(next(reversed(named))) if named else None


def is_active(submitted: Submitted) -> bool:
    """Whether it has neither ended nor been told to."""
    return submitted.finished_ns is None and template_of(submitted).outcome is None


def same_spec(a: WorkloadSpec, b: WorkloadSpec, but: set[str] | None = None) -> bool:
    if not a.upload:
        # It may be writing into its workdir, and that must not make it another job.
        but = {"snapshot", *(but or ())}
    return a.model_dump(exclude=but) == b.model_dump(exclude=but)


def submit(
    state: ClusterState,
    event: Apply,
    submission: Submission,
    shape: Shape,
    behind: Sequence[str] = (),
) -> None:
    """`behind` names what it replaces, which must be gone before it starts."""
    spec = submission.spec
    assert isinstance(spec, WorkloadSpec)
    job = spec if isinstance(spec, JobSpec) else None
    awaited = dict(_awaited(state, event, job)) if job else {}
    begin_ns = job.first_run_ns(state.now) if job else 0
    workload = Workload(
        id=submission.id,
        name=spec.name,
        owner=event.owner,
        spec=spec,
        shape=shape,
        number=submission.number or state.last_number + 1,
        submitted_ns=state.now,
        start_on=submission.start_on,
        by_admin=event.admin,
        groups=event.groups,
        waived=submission.waived,
        ad_hoc=event.always_new,
        waits_for=(*awaited, *(Dependency(id_, "end") for id_ in behind)) if job else (),
        on_hold=bool(job and job.hold),
        begin_ns=begin_ns,
        not_before_ns=begin_ns,
        before_edits=edits_between(event.edited_from, spec) if event.edited_from else {},
    )
    for other in awaited.values():
        workload = settled(workload, other)
    if job and job.array_indexes():
        state.put(JobArray(workload.id, workload, len(job.array_indexes())))
    elif workload.outcome:
        end(state, create(state, replace(workload, outcome=None)), workload.outcome, workload.note)
    else:
        create(state, workload)


def cancel(state: ClusterState, submitted: Submitted, note: str) -> None:
    if isinstance(submitted, Workload):
        end(state, submitted, WorkloadState.CANCELLED, note)
    elif is_active(submitted):
        ended = replace(
            submitted.template, outcome=WorkloadState.CANCELLED, note=note, waits_for=()
        )
        begin_sweep(state, submitted, ended)


def _awaited(
    state: ClusterState, event: Apply, job: JobSpec
) -> Iterator[tuple[Dependency, Submitted]]:
    for field, needs in _NEEDS.items():
        for name in getattr(job, field):
            other = find(state, name, event.history) or latest(state, event, name)
            if not other or template_of(other).is_service:
                message = f'you have no job "{name}". Submit it first, or put it above this one.'
                raise Refused(Problem(message, field))
            yield Dependency(other.id, needs), other
