"""Where a service's rollout stands, and the revisions that it has had."""

from tidelane.core.explain.status import ready_replicas, rollback_note
from tidelane.core.services.revisions import revisions_of
from tidelane.core.services.rollouts import canary_percent, traffic_weights
from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Workload
from tidelane.model.states import LEAVING
from tidelane.model.units import NEVER, SECOND, roughly
from tidelane.model.views import RevisionView, RolloutView


def rollout_view(state: ClusterState, service: Workload) -> RolloutView:
    ready = ready_replicas(state, service.id)
    updated = sum(replica.version == service.version for replica in ready)
    weights = traffic_weights(service) if canary_percent(service) else {}
    condition, reason = _condition(state, service, updated)
    return RolloutView(
        name=service.name,
        revision=service.version + 1,
        state=condition,
        reason=reason,
        updated_replicas=updated,
        old_replicas=len(ready) - updated,
        weights={version + 1: percent for version, percent in weights.items()},
    )


def revision_views(service: Workload, with_specs: bool) -> list[RevisionView]:
    views, before = [], None
    for revision in revisions_of(service).values():
        spec = revision.spec.written()
        earlier = before or spec
        past = "rolled_back" if revision.rolled_back else "superseded"
        views.append(
            RevisionView(
                revision=revision.version + 1,
                state="current" if revision.version == service.version else past,
                created_at=revision.created_ns / SECOND,
                reason=revision.rolled_back,
                changed=[
                    field for field in earlier | spec if earlier.get(field) != spec.get(field)
                ],
                spec=spec if with_specs else None,
            )
        )
        before = spec
    return views


def _condition(state: ClusterState, service: Workload, updated: int) -> tuple[str, str]:
    rollout, replicas = service.rollout, state.members(service.id)
    if rollout and rollout.failure:
        return "failed", rollout.failure
    if service.rejected_version is not None and not rollout:
        return "rolled_back", rollback_note(service)
    if rollout and rollout.paused_until_ns != NEVER:
        left = roughly(max(rollout.paused_until_ns - state.now, 0))
        if percent := canary_percent(service):
            return "progressing", f"it gets {percent}% of the requests for another {left}"
        return "watching", f"all replicas are replaced, and are watched for another {left}"
    wanted = service.id in state.missing_replicas or any(r.stage not in LEAVING for r in replicas)
    if not wanted:
        return "watching" if rollout else "complete", "idle; the next request starts a replica"
    if rollout or not (updated or service.ready_version == service.version):
        return "progressing", service.note or "waiting for new replicas to be ready"
    return "complete", service.note
