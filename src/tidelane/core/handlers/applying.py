"""Specs into records, all or none."""

from dataclasses import replace as replace_fields

from msgspec.structs import replace

from tidelane.core.admission.declarations import check_declarations, declare
from tidelane.core.admission.prune import ended_by, prune, remove_declaration
from tidelane.core.admission.quota import check_guarantee, check_quota
from tidelane.core.admission.validation import check_workload
from tidelane.core.admission.warnings import warnings_for
from tidelane.core.lifecycle.submission import cancel, find, is_active, latest, submit
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Apply, Submission, Undeclare
from tidelane.model.records import Workload, template_of
from tidelane.model.shape import Shape, shape_of
from tidelane.model.specs.base import Spec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.scaling import ScalingFields
from tidelane.model.specs.workloads import ServiceSpec, WorkloadSpec
from tidelane.model.views import Applied

_NEEDS_NO_NEW_REPLICAS = {
    *ScalingFields.model_fields,
    *("auth", "deadline", "labels", "priority", "queue_timeout", "start_timeout"),
}


def on_apply(event: Apply, state: ClusterState) -> tuple[Applied, ...]:
    mark = state.mark()
    results: dict[int, Applied] = {}
    problems: list[Problem] = []
    # Declarations go first, so that a file may use a queue that it defines further down.
    numbered = sorted(
        enumerate(event.submissions), key=lambda s: isinstance(s[1].spec, WorkloadSpec)
    )
    for document, submission in numbered:
        try:
            results[document] = _apply_one(state, event, submission)
        except Refused as refusal:
            problems += (replace_fields(p, document=document) for p in refusal.problems)
    problems += check_declarations(state, [submission.spec for submission in event.submissions])
    if problems:
        raise Refused(*problems)
    pruned = prune(state, event) if event.prune else []
    for document, submission in numbered:
        if warnings := warnings_for(state, submission.spec):
            results[document] = replace_fields(results[document], warnings=warnings)
    if event.dry_run:
        state.roll_back(mark)
    return (*(results[document] for document in sorted(results)), *pruned)


def on_undeclare(event: Undeclare, state: ClusterState) -> tuple[Applied, ...]:
    return (remove_declaration(state, event.type, event.name),)


def _apply_one(state: ClusterState, event: Apply, submission: Submission) -> Applied:
    spec = submission.spec
    if isinstance(spec, QueueSpec):
        check_guarantee(state, spec)
    if not isinstance(spec, WorkloadSpec):
        ends = ended_by(state, spec)
        return Applied(spec.type, spec.name, declare(state, spec, event.owner), ends=ends)

    if repeated := find(state, submission.id, event.history):
        if not _same(template_of(repeated).spec, spec):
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
            return _update_service(state, event, before, spec)
    elif (active or not event.rerun) and _same(before.spec, spec):
        return Applied(spec.type, spec.name, "unchanged", earlier.id)

    shape = _admit(state, event, spec)
    running = [w.name for w in state.placed_jobs(earlier.id) if active and w.outcome is None]
    if running and not event.replace:
        message = "this job is running with another spec. Add --replace to stop it and start anew."
        raise Refused(Problem(message, "name"))
    cancel(state, earlier, "replaced by a new spec")
    submit(state, event, submission, shape, [earlier.id] if state.placed_jobs(earlier.id) else [])
    action = "replaced" if spec.type == "job" else "created"
    return Applied(spec.type, spec.name, action, submission.id, running)


def _admit(state: ClusterState, event: Apply, spec: WorkloadSpec) -> Shape:
    """Refuse it if it could never run, and return what it needs of a node."""
    shape = shape_of(spec)
    check_workload(state, spec, shape)
    check_quota(state, spec, shape, event.admin)
    return shape


def _update_service(
    state: ClusterState, event: Apply, service: Workload, spec: ServiceSpec
) -> Applied:
    if _same(service.spec, spec):
        return Applied(spec.type, spec.name, "unchanged", service.id)
    shape = _admit(state, event, spec)
    rolls_out = not _same(service.spec, spec, but=_NEEDS_NO_NEW_REPLICAS)
    state.put(
        replace(
            service,
            spec=spec,
            shape=shape,
            by_admin=event.admin,
            version=service.version + rolls_out,
            failures=0,
            not_before_ns=0,
            note="",
        )
    )
    return Applied(spec.type, spec.name, "updated", service.id)


def _same(a: Spec, b: Spec, but: set[str] | None = None) -> bool:
    if isinstance(a, WorkloadSpec) and not a.upload:
        # It may be writing into its workdir, and that must not make it another job.
        but = {"snapshot", *(but or ())}
    return a.model_dump(exclude=but) == b.model_dump(exclude=but)
