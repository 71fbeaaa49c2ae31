"""Changing one's mind about a job."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Body

from tidelane.model.errors import Problem, Refused
from tidelane.model.events import Edit, SetOnHold
from tidelane.model.identity import Identity
from tidelane.model.records import template_of
from tidelane.model.specs.parsing import revised
from tidelane.model.specs.workloads import EDITABLE, JobSpec
from tidelane.model.views import WorkloadView
from tidelane.server.acting import act, audit_item
from tidelane.server.auth.roles import Member, check_owns
from tidelane.server.context import Server
from tidelane.server.names import resolve, resolve_one
from tidelane.server.views import workload_view

router = APIRouter(prefix="/api/v1/workloads", tags=["workloads"])


@router.post("/{name}/hold")
async def hold(server: Server, caller: Member, name: str) -> WorkloadView:
    """Keep it from starting until it is released. If it runs, it goes on."""
    return await act(server, caller, "hold", name, _setting_hold(caller, True))


@router.post("/{name}/release")
async def release(server: Server, caller: Member, name: str) -> WorkloadView:
    """Only an admin can lift the hold that an admin has put on another's job."""
    return await act(
        server,
        caller,
        "release",
        name,
        lambda id_: SetOnHold(id_, False, caller.user, caller.admin),
    )


def _setting_hold(caller: Identity, on_hold: bool) -> Callable[[str], SetOnHold]:
    return lambda id_: SetOnHold(id_, on_hold, caller.user, caller.admin)


@router.post("/{name}/edit")
async def edit(
    server: Server, caller: Member, name: str, fields: Annotated[dict[str, Any], Body()]
) -> WorkloadView:
    """Give `priority`, `queue`, `max_duration`, `begin` or `retries` anew. Null removes one."""
    found = resolve(server, caller, name)
    check_owns(caller, job := template_of(found))
    if job.is_service:
        raise Refused("only jobs can be edited. To change a service, apply its spec.")
    choices = f"Give one of {', '.join(EDITABLE)}."
    if not fields:
        raise Refused(f"there is nothing to change. {choices}")
    if fixed := [field for field in fields if field not in EDITABLE]:
        raise Refused(Problem(f"it cannot be edited. {choices}", fixed[0][:80]))
    spec = revised(job.spec, **fields)
    assert isinstance(spec, JobSpec)
    admitted = await server.admission.vet_edit(caller, job, spec)
    was, now = job.spec.written(), admitted.spec.written()
    changes = (f"{field}: {was.get(field, 'none')} -> {now.get(field, 'none')}" for field in fields)
    item = audit_item(job, *changes)
    violations = [
        item._replace(outcome="violation", detail=f"policy {each.policy}: {each.message}")
        for each in admitted.findings
    ]
    event = Edit(found.id, job.spec, admitted.spec, caller.admin, "begin" in fields)
    [applied] = await server.audit.ask(caller, "edit", event, lambda _: [item, *violations])
    view = workload_view(server, resolve_one(server, caller, found.id))
    return replace(view, warnings=applied.warnings + admitted.warnings)
