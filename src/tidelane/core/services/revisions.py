"""A service's revisions: making a new one the current one, and going back to an earlier one."""

from msgspec.structs import replace

from tidelane.core.lifecycle.submission import same_spec
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.records import Revision, Rollout, Workload
from tidelane.model.shape import shape_of
from tidelane.model.specs.scaling import ScalingFields
from tidelane.model.specs.workloads import ServiceSpec, WorkloadSpec
from tidelane.model.states import SUSPENDED, Stage
from tidelane.model.units import NEVER

MAX_REVISIONS = 10
_NEEDS_NO_NEW_REPLICAS = {
    *ScalingFields.model_fields,
    *("auth", "deadline", "labels", "model_aliases", "models", "priority", "queue_timeout"),
    *("request_timeout", "rollout", "start_timeout"),
} - {"share_gpu"}
_NEVER_ROLLED_BACK = ("auth", "models", "model_aliases")
"""Going back must neither open a service that was closed, nor take a name that was given up."""


def needs_new_replicas(before: WorkloadSpec, after: WorkloadSpec) -> bool:
    return not same_spec(before, after, but=_NEEDS_NO_NEW_REPLICAS)


def revisions_of(service: Workload) -> dict[int, Revision]:
    """By version, oldest first. The current one has the changes that needed no new replicas."""
    revisions = {revision.version: revision for revision in service.revisions}
    first = Revision(service.version, service.spec, service.by_admin, service.submitted_ns)
    current = revisions.get(service.version, first)
    revisions[service.version] = replace(current, spec=service.spec, by_admin=service.by_admin)
    return revisions


def previous_version(service: Workload) -> int | None:
    """The one that `undo` goes back to by default."""
    if service.rollout:
        return service.rollout.stable
    earlier = (r for r in service.revisions if r.version < service.version and not r.rolled_back)
    return max((revision.version for revision in earlier if revision.worked), default=None)


def with_spec(service: Workload, spec: WorkloadSpec, by_admin: bool) -> Workload:
    """A new spec may mend a crash loop, so the back-off begins anew."""
    return replace(
        service,
        spec=spec,
        shape=shape_of(spec),
        by_admin=by_admin,
        failures=0,
        not_before_ns=0,
        note="",
    )


def roll_out(state: ClusterState, service: Workload, spec: ServiceSpec, by_admin: bool) -> None:
    """Make a spec the current revision. Reverting an update under way keeps the old replicas."""
    revisions = revisions_of(service)
    revision = Revision(max(revisions) + 1, spec, by_admin, state.now)
    if service.rollout and not needs_new_replicas(revisions[service.rollout.stable].spec, spec):
        revision = replace(revisions[service.rollout.stable], spec=spec, by_admin=by_admin)
    state.put(_switched(state, service, revision))


def roll_back(state: ClusterState, service: Workload, version: int, reason: str) -> None:
    """Replicas of that revision that still run are the current ones again."""
    revisions = revisions_of(service)
    revisions[service.version] = replace(revisions[service.version], rolled_back=reason)
    restored = replace(
        revisions[version], spec=restored_spec(state, service, version), rolled_back=""
    )
    rejected = service.version if service.rejected_version is None else service.rejected_version
    note = f"revision {service.version + 1} was rolled back to {version + 1}: {reason}"
    service = _switched(state, replace(service, revisions=tuple(revisions.values())), restored)
    if service.rollout:
        service = replace(
            service, rollout=replace(service.rollout, step=len(service.service.rollout.canary))
        )
    state.put(replace(service, rejected_version=None if rejected == version else rejected))
    state.timeline.append(
        TimelineEvent(state.now, EventReason.ROLLED_BACK, service.id, service.name, reason=note)
    )


def restored_spec(state: ClusterState, service: Workload, version: int) -> ServiceSpec:
    spec, kept = revisions_of(service)[version].spec, list(_NEVER_ROLLED_BACK)
    if spec.queue != "default" and f"queue/{spec.queue}" not in state.declarations:
        kept.append("queue")
    before, now = spec.written(), service.spec.written()
    return ServiceSpec.model_validate(
        {field: value for field, value in before.items() if field not in kept}
        | {field: now[field] for field in kept if field in now}
    )


def _switched(state: ClusterState, service: Workload, revision: Revision) -> Workload:
    """There is a rollout only if there is another revision that worked, to go back to."""
    revisions, rollout = revisions_of(service), None
    if service.rollout and service.rollout.stable == revision.version:
        rollout = None
    elif service.rollout and not _has_taken_over(service, service.rollout):
        rollout = Rollout(service.rollout.stable, state.now, service.rollout.stable_error_rate)
    elif _has_served(state, service):
        revisions[service.version] = replace(revisions[service.version], worked=True)
        error_rate = state.error_rates.of(service.id, service.version).rate
        rollout = Rollout(service.version, state.now, error_rate)
    elif (working := previous_version(service)) not in (None, revision.version):
        assert working is not None
        rollout = Rollout(working, state.now)
    revisions[revision.version] = revision
    needed = (revision.version, rollout and rollout.stable, service.rejected_version)
    for version in [each for each in revisions if each not in needed]:
        if len(revisions) > MAX_REVISIONS:
            del revisions[version]
    return replace(
        with_spec(service, revision.spec, revision.by_admin),
        version=revision.version,
        revisions=tuple(revisions.values()),
        rollout=rollout,
        rejected_version=None,
    )


def _has_taken_over(service: Workload, rollout: Rollout) -> bool:
    """Whether it has replaced every old replica without trouble, and is only being watched."""
    at_end = rollout.step >= len(service.service.rollout.canary)
    return at_end and rollout.paused_until_ns != NEVER and not (rollout.failure or rollout.failures)


def _has_served(state: ClusterState, service: Workload) -> bool:
    if service.ready_version == service.version or revisions_of(service)[service.version].worked:
        return True
    # An earlier release did not record `ready_version`.
    if not (replicas := state.members(service.id)):
        return bool(service.serial) and not (service.failures or service.revisions)
    current = (replica for replica in replicas if replica.version == service.version)
    return any(replica.stage is Stage.RUNNING or replica.stage in SUSPENDED for replica in current)
