"""Applying, listing and deleting specs."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header
from pydantic import BaseModel, ConfigDict

from tidelane.core.queries import is_active
from tidelane.model.errors import Forbidden, NotFound, Problem, Refused, suggestion
from tidelane.model.events import Cancel, Undeclare
from tidelane.model.identity import Identity
from tidelane.model.records import Submitted, Workload, template_of
from tidelane.model.specs.parsing import SPEC_TYPES
from tidelane.model.views import Applied, WorkloadView
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import Member, Viewer, check_owns
from tidelane.server.context import Context, Server
from tidelane.server.names import resolve, resolve_one
from tidelane.server.views import workload_view

router = APIRouter(prefix="/api/v1", tags=["specs"])

Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=1024)]
_WORKLOADS = ("job", "service")


class ApplyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    specs: list[dict[str, Any]]
    dry_run: bool = False
    rerun: bool = False
    replace: bool = False
    prune: bool = False


@router.post("/apply")
async def apply(
    server: Server, caller: Member, body: ApplyRequest, key: Key = None
) -> list[Applied]:
    """Make the cluster match these specs: all of them, or none."""
    with server.audit.request(caller, "apply", _named(body.specs)):
        return await server.submitter.submit(
            caller,
            body.specs,
            key=key,
            rerun=body.rerun,
            replace_running=body.replace,
            dry_run=body.dry_run,
            prune=body.prune,
        )


@router.post("/jobs")
async def submit(
    server: Server, caller: Member, job: Annotated[dict[str, Any], Body()], key: Key = None
) -> WorkloadView:
    """Make a new job. Repeating an `Idempotency-Key` gives the same job."""
    if job.setdefault("type", "job") != "job":
        raise Refused(Problem("only jobs are submitted. Apply other specs.", "type"))
    with server.audit.request(caller, "submit", _named([job])):
        [applied] = await server.submitter.submit(caller, [job], key=key, always_new=True)
    view = workload_view(server, resolve_one(server, caller, applied.id or ""))
    return replace(view, warnings=applied.warnings)


def _named(specs: list[dict[str, Any]]) -> str:
    """What a request is about, for the audit log. Its specs have not been checked yet."""
    pairs = ((spec.get("type"), spec.get("name")) for spec in specs)
    return ", ".join(
        "/".join(part if isinstance(part, str) else "?" for part in pair) for pair in pairs
    )


@router.get("/specs")
async def specs(
    server: Server, caller: Viewer, type: str | None = None, name: str | None = None
) -> list[dict[str, Any]]:
    """Declarations, and the caller's workloads that have not ended, as they were written."""
    kind = _spec_type(type) if type else None
    if kind in _WORKLOADS and name:
        return [template_of(_owned(server, caller, kind, name)).spec.written()]
    state = server.state
    names = (named for owner, named in state.by_name.groups if owner == caller.user)
    ids = (id_ for named in names for id_ in state.by_name[caller.user, named])
    active = map(template_of, filter(is_active, filter(None, map(state.submitted, ids))))
    own = {workload.name: workload.spec for workload in active}
    declared = [state.declarations[id_].spec for id_ in sorted(state.declarations)]
    found = [
        s for s in (*declared, *own.values()) if kind in (None, s.type) and name in (None, s.name)
    ]
    if name and not found:
        raise NotFound(f'there is no {kind or "spec"} "{name}".')
    return [spec.written() for spec in found]


@router.delete("/specs/{type}/{name:path}")
async def delete(server: Server, caller: Member, type: str, name: str) -> list[Applied]:
    """Remove a declaration, or end a workload."""
    kind = _spec_type(type)
    if kind not in _WORKLOADS:
        if not caller.admin:
            raise Forbidden(f"only an admin may delete a {kind}.")
        item = AuditItem(f"{kind}/{name}", "deleted")
        return await server.audit.ask(caller, "delete", Undeclare(kind, name), lambda _: [item])
    found = _owned(server, caller, kind, name)
    first = found if isinstance(found, Workload) else found.job_at(0)
    cancel = Cancel(found.id, f"deleted by {caller.user}")
    item = AuditItem(
        f"{kind}/{first.spec.name}", "deleted", f"id {first.array or first.id} of {first.owner}"
    )
    await server.audit.ask(caller, "delete", cancel, lambda _: [item])
    return [Applied(kind, first.spec.name, "deleted", first.id)]


def _owned(server: Context, caller: Identity, kind: str, name: str) -> Submitted:
    found = resolve(server, caller, name)
    check_owns(caller, workload := template_of(found))
    if workload.spec.type != kind:
        raise NotFound(f'"{name}" is a {workload.spec.type}, not a {kind}.')
    return found


def _spec_type(word: str) -> str:
    singular = word.lower().replace("policies", "policy").removesuffix("s")
    if singular not in SPEC_TYPES:
        raise Refused(f'"{word}" is not a type of spec. {suggestion(word, SPEC_TYPES)}')
    return singular
