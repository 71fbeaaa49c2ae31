"""Specs into records, all or none."""

from dataclasses import replace as replace_fields

from msgspec.structs import replace

from tidelane.core.admission.advance_reservations import check_reservations
from tidelane.core.admission.declarations import check_declarations, declare
from tidelane.core.admission.model_names import check_model_names
from tidelane.core.admission.prune import ended_by, prune, remove_declaration
from tidelane.core.admission.quota import check_guarantee, check_quota
from tidelane.core.admission.validation import check_workload
from tidelane.core.admission.warnings import gap_warnings, grace_warnings, warnings_for
from tidelane.core.lifecycle.edits import spec_as_submitted
from tidelane.core.lifecycle.submission import cancel, find, is_active, latest, same_spec, submit
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.services.revisions import (
    needs_new_replicas,
    restored_spec,
    revisions_of,
    roll_back,
    roll_out,
    with_spec,
)
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Apply, Submission, Undeclare, UndoRollout
from tidelane.model.records import Workload, template_of
from tidelane.model.shape import Shape, shape_of
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.workloads import EDITABLE, ServiceSpec, WorkloadSpec
from tidelane.model.views import Applied

_EDIT_INSTEAD = '"tidelane edit" makes such a change in place, and keeps the jobs that wait for it.'


def on_apply(scheduler: Scheduler, event: Apply, state: ClusterState) -> tuple[Applied, ...]:
    mark = state.mark()
    results: dict[int, Applied] = {}
    problems: list[Problem] = []
    # Declarations go first, so that a file may use a queue that it defines further down.
    numbered = sorted(
        enumerate(event.submissions), key=lambda s: isinstance(s[1].spec, WorkloadSpec)
    )
    for document, submission in numbered:
        try:
            results[document] = _apply_one(scheduler, event, submission)
        except Refused as refusal:
            problems += (replace_fields(p, document=document) for p in refusal.problems)
    problems += check_declarations(state, [submission.spec for submission in event.submissions])
    if problems:
        raise Refused(*problems)
    pruned = prune(state, event) if event.prune else []
    check_model_names(state, event)
    check_reservations(state, [submission.spec for submission in event.submissions])
    for document, submission in numbered:
        spec = submission.spec
        if warnings := warnings_for(state, spec) + grace_warnings(state, spec, event.admin):
            warnings += results[document].warnings
            results[document] = replace_fields(results[document], warnings=warnings)
    if event.dry_run:
        state.roll_back(mark)
    return (*(results[document] for document in sorted(results)), *pruned)


def on_undeclare(event: Undeclare, state: ClusterState) -> tuple[Applied, ...]:
    return (remove_declaration(state, event.type, event.name),)


def on_undo_rollout(
    scheduler: Scheduler, event: UndoRollout, state: ClusterState
) -> tuple[Applied, ...]:
    service = state.workloads[event.workload] if event.workload in state.services else None
    if service is None or event.version not in revisions_of(service):
        raise Refused('that revision is gone. See "tidelane rollout history".')
    if event.version == service.version:
        return (Applied("service", service.name, "unchanged", service.id),)
    _admit(state, event, restored_spec(state, service, event.version))
    roll_back(state, service, event.version, event.reason)
    state.error_rates.keep_only(service.id, service.version)
    warnings = gap_warnings(scheduler, state.workloads[service.id])
    return (Applied("service", service.name, "updated", service.id, warnings=warnings),)


def _apply_one(scheduler: Scheduler, event: Apply, submission: Submission) -> Applied:
    state, spec = scheduler.state, submission.spec
    if isinstance(spec, QueueSpec):
        check_guarantee(state, spec)
    if not isinstance(spec, WorkloadSpec):
        ends = ended_by(state, spec)
        return Applied(spec.type, spec.name, declare(state, spec, event.owner), ends=ends)

    if repeated := find(state, submission.id, event.history):
        if not same_spec(spec_as_submitted(template_of(repeated)), spec):
            raise Refused("this idempotency key was used for another spec. Use a new key.")
        return Applied(spec.type, spec.name, "unchanged", submission.id)

    always_new = event.always_new and not isinstance(spec, ServiceSpec)
    earlier = None if always_new else latest(state, event, spec.name)
    if earlier is None:
        submit(state, event, submission, _admit(state, event, spec))
        return Applied(spec.type, spec.name, "created", submission.id)

    before, active = template_of(earlier), is_active(earlier)
    if active and before.spec.type != spec.type:
        message = f"you have a {before.spec.type} of this name. Cancel it, or rename this one."
        raise Refused(Problem(message, "name"))
    if isinstance(spec, ServiceSpec):
        if active:
            return _update_service(scheduler, event, before, spec)
    elif (active or not event.rerun) and _is_unchanged(before, spec):
        return Applied(spec.type, spec.name, "unchanged", earlier.id)

    shape = _admit(state, event, spec)
    running = [w.name for w in state.placed_jobs(earlier.id) if active and w.outcome is None]
    editable = active and same_spec(before.spec, spec, set(EDITABLE))
    hints = [_EDIT_INSTEAD] if editable else []
    if running and not event.replace:
        message = "this job is running with another spec. Add --replace to stop it and start anew."
        raise Refused(Problem(" ".join([message, *hints]), "name"))
    cancel(state, earlier, "replaced by a new spec")
    submit(state, event, submission, shape, [earlier.id] if state.placed_jobs(earlier.id) else [])
    action = "replaced" if spec.type == "job" else "created"
    return Applied(spec.type, spec.name, action, submission.id, running, warnings=hints)


def _is_unchanged(job: Workload, spec: WorkloadSpec) -> bool:
    """The file that a job came from does not undo its edits, nor run it again."""
    return same_spec(job.spec, spec) or same_spec(spec_as_submitted(job), spec)


def _admit(state: ClusterState, event: Apply | UndoRollout, spec: WorkloadSpec) -> Shape:
    """Refuse it if it could never run, and return what it needs of a node."""
    shape = shape_of(spec)
    check_workload(state, spec, shape)
    check_quota(state, spec, shape, event.admin)
    return shape


def _update_service(
    scheduler: Scheduler, event: Apply, service: Workload, spec: ServiceSpec
) -> Applied:
    state, name = scheduler.state, spec.name
    if same_spec(service.spec, spec):
        state.put(replace(service, rejected_version=None))
        return Applied(spec.type, name, "unchanged", service.id)
    if service.rejected_version is not None and not event.rerun:
        # A loop that applies the same files again and again must not repeat the outage.
        rejected = revisions_of(service)[service.rejected_version]
        if same_spec(rejected.spec, spec):
            warning = (
                f"this is revision {rejected.version + 1} of {name}, which was rolled back: "
                f"{rejected.rolled_back}. Change it, or add --rerun to try it again."
            )
            return Applied(spec.type, name, "skipped", service.id, warnings=[warning])
    _admit(state, event, spec)
    if not needs_new_replicas(service.spec, spec):
        state.put(replace(with_spec(service, spec, event.admin), rejected_version=None))
        return Applied(spec.type, name, "updated", service.id)
    roll_out(state, service, spec, event.admin)
    warnings = gap_warnings(scheduler, state.workloads[service.id])
    return Applied(spec.type, name, "updated", service.id, warnings=warnings)
