"""A service's rollout and its revisions."""

from typing import Annotated

from fastapi import APIRouter, Query

from tidelane.core.queries import (
    previous_version,
    restored_spec,
    revision_views,
    revisions_of,
    rollout_view,
)
from tidelane.model.errors import NotFound, Refused
from tidelane.model.events import UndoRollout
from tidelane.model.identity import Identity
from tidelane.model.records import Workload
from tidelane.model.views import Applied, RevisionView, RolloutView
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import Member, Viewer, check_owns, owns
from tidelane.server.context import Context, Server
from tidelane.server.names import resolve_one

router = APIRouter(prefix="/api/v1/workloads/{name}/rollout", tags=["rollouts"])


@router.get("")
async def rollout_status(server: Server, caller: Viewer, name: str) -> RolloutView:
    return rollout_view(server.state, running_service(server, caller, name))


@router.get("/history")
async def rollout_history(server: Server, caller: Viewer, name: str) -> list[RevisionView]:
    """Oldest first. Only its owner and admins see the specs."""
    service = running_service(server, caller, name)
    return revision_views(service, with_specs=owns(caller, service))


@router.post("/undo")
async def rollout_undo(
    server: Server,
    caller: Member,
    name: str,
    to_revision: Annotated[int | None, Query(ge=1)] = None,
) -> Applied:
    """Go back to a revision: by default, the last one before this that worked."""
    with server.audit.request(caller, "undo", f"service/{name}"):
        service = running_service(server, caller, name)
        check_owns(caller, service)
        version = to_revision - 1 if to_revision else previous_version(service)
        if version is None or version not in revisions_of(service):
            missing = f"revision {to_revision}" if to_revision else "earlier revision that worked"
            raise Refused(f'{service.name} has no {missing}. See "tidelane rollout history".')
        if caller.user == service.owner:
            # Policies, grants and secrets may have changed since that revision was applied.
            await server.admission.vet(caller, [restored_spec(server.state, service, version)], ())
        event = UndoRollout(service.id, version, f"undone by {caller.user}", caller.admin)
        detail = f"id {service.id} of {service.owner}, to revision {version + 1}"
        item = AuditItem(f"service/{service.name}", "done", detail)
        [applied] = await server.audit.ask(caller, "undo", event, lambda _: [item])
        return applied


def running_service(server: Context, caller: Identity, name: str) -> Workload:
    workload = resolve_one(server, caller, name)
    if not workload.is_service:
        raise Refused(f"{workload.name} is a job. Only services have revisions.")
    if workload.outcome:
        raise NotFound(f"the service {workload.name} has ended. Apply it again.")
    return workload
