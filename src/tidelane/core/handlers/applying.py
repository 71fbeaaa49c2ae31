"""Specs into records, all or none."""

from dataclasses import replace as replace_fields

from msgspec.structs import replace

from tidelane.core.admission.declarations import check_declarations, declare
from tidelane.core.admission.prune import ended_by, prune, remove_declaration
from tidelane.core.admission.quota import check_guarantee, check_quota
from tidelane.core.admission.validation import check_workload
from tidelane.core.admission.warnings import warnings_for
from tidelane.core.lifecycle.completion import end
from tidelane.core.lifecycle.submission import latest, submit, with_id
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Apply, Submission, Undeclare
from tidelane.model.records import Workload
from tidelane.model.shape import shape_of
from tidelane.model.specs.base import Spec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.scaling import ScalingFields
from tidelane.model.specs.workloads import ServiceSpec, WorkloadSpec
from tidelane.model.states import WorkloadState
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

    if repeated := with_id(state, event, submission.id):
        if not _same(repeated[0].spec, spec):
            raise Refused("this idempotency key was used for another spec. Use a new key.")
        return Applied(spec.type, spec.name, "unchanged", submission.id)

    always_new = event.always_new and not isinstance(spec, ServiceSpec)
    earlier = [] if always_new else latest(state, event, spec.name)
    live = [workload for workload in earlier if workload.finished_ns is None]
    active = [workload for workload in live if workload.outcome is None]
    if active and active[0].spec.type != spec.type:
        message = f"you have a {active[0].spec.type} of this name. Cancel it, or rename this one."
        raise Refused(Problem(message, "name"))
    if isinstance(spec, ServiceSpec) and active:
        return _update_service(state, event, active[0], spec)
    same = bool(earlier) and not isinstance(spec, ServiceSpec) and _same(earlier[0].spec, spec)
    if same and (active or not event.rerun):
        return Applied(spec.type, spec.name, "unchanged", earlier[0].array or earlier[0].id)

    check_workload(state, event, spec)
    check_quota(state, spec, event.admin)
    running = [workload for workload in active if state.members(workload.id)]
    if running and not event.replace:
        message = "this job is running with another spec. Add --replace to stop it and start anew."
        raise Refused(Problem(message, "name"))
    for workload in active:
        end(state, state.workloads[workload.id], WorkloadState.CANCELLED, "replaced by a new spec")
    submit(state, event, submission, behind=[w.id for w in live if state.members(w.id)])
    action = "replaced" if earlier and spec.type == "job" else "created"
    return Applied(spec.type, spec.name, action, submission.id, [w.name for w in running])


def _update_service(
    state: ClusterState, event: Apply, service: Workload, spec: ServiceSpec
) -> Applied:
    if _same(service.spec, spec):
        return Applied(spec.type, spec.name, "unchanged", service.id)
    check_workload(state, event, spec)
    check_quota(state, spec, event.admin)
    rolls_out = not _same(service.spec, spec, but=_NEEDS_NO_NEW_REPLICAS)
    state.put(
        replace(
            service,
            spec=spec,
            shape=shape_of(spec),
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
