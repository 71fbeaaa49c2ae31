"""Holding, releasing and editing a job or a whole array."""

from contextlib import suppress

from msgspec.structs import replace

from tidelane.core.admission.quota import check_quota
from tidelane.core.admission.validation import check_workload
from tidelane.core.lifecycle.arrays import begin_sweep
from tidelane.core.lifecycle.edits import (
    BEGIN,
    TERMS,
    check_edit_while_running,
    edits_between,
    has_started,
    put_edited,
    spec_as_submitted,
)
from tidelane.core.lifecycle.holds import put_hold
from tidelane.core.lifecycle.submission import find, is_active
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Forbidden, Problem, Refused
from tidelane.model.events import Edit, RunReviewed, SetOnHold
from tidelane.model.records import JobArray, Submitted, Workload, template_of
from tidelane.model.shape import shape_of
from tidelane.model.specs.workloads import JobSpec
from tidelane.model.views import Applied


def on_set_on_hold(event: SetOnHold, state: ClusterState) -> None:
    found = _changeable(state, event.workload, "held or released")
    job = template_of(found)
    if event.on_hold:
        flags = {"admin_hold" if event.admin and event.user != job.owner else "on_hold": True}
    elif event.admin:
        flags = {"on_hold": False, "admin_hold": False}
    elif job.admin_hold:
        raise Forbidden(f"an admin has put {job.name} on hold. Ask one to release it.")
    else:
        flags = {"on_hold": False}
    _put_holds(state, found, **flags)


def on_run_reviewed(event: RunReviewed, state: ClusterState) -> None:
    if (found := find(state, event.workload)) and is_active(found):
        _put_holds(state, found, refusal=event.refusal)


def _put_holds(state: ClusterState, found: Submitted, **holds: object) -> None:
    if isinstance(found, JobArray):
        begin_sweep(state, found, replace(found.template, **holds), *holds)
    else:
        put_hold(state, replace(found, **holds))


def on_edit(event: Edit, state: ClusterState) -> tuple[Applied, ...]:
    found = _changeable(state, event.workload, "edited")
    job, spec = template_of(found), event.spec
    assert isinstance(spec, JobSpec)
    if job.spec != event.was:
        raise Refused("it was edited by another request meanwhile. Try again.")
    before_edits = edits_between(spec_as_submitted(job), spec)
    edited = replace(job, spec=spec, waived=event.waived, before_edits=before_edits)
    return (_edit(state, found, edited, event.admin, event.moves_begin),)


def _edit(
    state: ClusterState, found: Submitted, edited: Workload, admin: bool, moves_begin: bool
) -> Applied:
    """`edited` is its record with another spec. The warnings name jobs that were passed over."""
    spec, warnings = edited.job, list[str]()
    edited = replace(edited, shape=shape_of(spec), by_admin=edited.by_admin and admin)
    check_workload(state, spec, edited.shape)
    check_quota(state, spec, edited.shape, edited.by_admin)
    if moves_begin:
        at_ns = spec.begin_ns(state.now) if spec.begin else spec.next_run_ns(state.now)
        edited = replace(edited, begin_ns=at_ns, not_before_ns=at_ns)
    if isinstance(found, JobArray):
        begin_sweep(state, found, edited, *TERMS, *(BEGIN if moves_begin else ()))
        if passed_over := _edit_running_jobs(state, edited, admin):
            warnings.append(f"{passed_over} of its jobs had started, and stay as they were.")
    else:
        if has_started(state, found):
            check_edit_while_running(found, edited, admin)
            if moves_begin:
                raise Refused(Problem(f"{found.name} has started already.", "begin"))
        put_edited(state, found, edited)
    return Applied("job", edited.name, "updated", found.id, warnings=warnings)


def _edit_running_jobs(state: ClusterState, template: Workload, admin: bool) -> int:
    """The sweep deals with those that wait. Returns how many may not be edited as they run."""
    passed_over, terms = 0, {name: getattr(template, name) for name in TERMS}
    for job in state.placed_jobs(template.id):
        passed_over += 1
        with suppress(Refused):
            if has_started(state, job):
                check_edit_while_running(job, replace(job, **terms), admin)
            put_edited(state, job, replace(job, **terms))
            passed_over -= 1
    return passed_over


def _changeable(state: ClusterState, id_: str, verb: str) -> Submitted:
    found = find(state, id_)
    if found is None or not is_active(found):
        raise Refused(f"it has ended, so it cannot be {verb}.")
    if template_of(found).is_service:
        raise Refused(f"only jobs can be {verb}. To change a service, apply its spec.")
    if isinstance(found, Workload) and state.is_unswept(found):
        raise Refused("a change to its whole array has yet to reach it. Try again in a moment.")
    return found
