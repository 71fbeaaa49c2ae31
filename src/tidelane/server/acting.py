"""What a caller does to a named workload: checked for ownership, and written to the audit log."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tidelane.core.queries import spec_as_submitted
from tidelane.model.errors import Forbidden, Problem, Refused
from tidelane.model.events import Edit, Event, SetOnHold
from tidelane.model.identity import Identity
from tidelane.model.records import JobArray, Workload, template_of
from tidelane.model.specs.arrays import format_indexes
from tidelane.model.specs.parsing import revised
from tidelane.model.specs.workloads import EDITABLE, JobSpec
from tidelane.model.states import WorkloadState
from tidelane.model.views import WorkloadView
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import check_owns
from tidelane.server.context import Context
from tidelane.server.names import resolve, resolve_one
from tidelane.server.views import workload_view


async def act(
    server: Context, caller: Identity, action: str, name: str, event: Callable[[str], Event]
) -> WorkloadView:
    found = resolve(server, caller, name)
    check_owns(caller, target := template_of(found))
    await server.audit.ask(caller, action, event(found.id), lambda _: [audit_item(target)])
    return workload_view(server, resolve_one(server, caller, found.id))


def audit_item(target: Workload, *details: str) -> AuditItem:
    which = f"id {target.array or target.id} of {target.owner}"
    return AuditItem(f"{target.spec.type}/{target.spec.name}", "done", "; ".join((which, *details)))


async def set_hold(server: Context, caller: Identity, name: str, on_hold: bool) -> WorkloadView:
    event = partial(SetOnHold, on_hold=on_hold, user=caller.user, admin=caller.admin)
    return await act(server, caller, "hold" if on_hold else "release", name, event)


async def edit_job(
    server: Context, caller: Identity, name: str, fields: Mapping[str, Any]
) -> WorkloadView:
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
    if "max_duration" in fields and spec.max_duration == 0:
        message = 'zero would end the job at once. Write "none" for no limit, or cancel the job.'
        raise Refused(Problem(message, "max_duration"))
    admitted = await server.admission.vet_edit(caller, job, spec)
    was, now = job.spec.written(), admitted.spec.written()
    changes = (f"{field}: {was.get(field, 'none')} -> {now.get(field, 'none')}" for field in fields)
    item = audit_item(job, *changes)
    violations = [
        item._replace(outcome="violation", detail=f"policy {each.policy}: {each.message}")
        for each in admitted.findings
    ]
    event = Edit(
        found.id, job.spec, admitted.spec, caller.admin, "begin" in fields, admitted.waived
    )
    [applied] = await server.audit.ask(caller, "edit", event, lambda _: [item, *violations])
    view = workload_view(server, resolve_one(server, caller, found.id))
    return replace(view, warnings=applied.warnings + admitted.warnings)


async def rerun_job(server: Context, caller: Identity, name: str, whole: bool) -> WorkloadView:
    """A new job with the spec of one that has ended. It is admitted like any other."""
    found = resolve(server, caller, name)
    job = template_of(found)
    if job.owner != caller.user:
        raise Forbidden(f"{job.name} belongs to {job.owner}, and only they can run it again.")
    if job.is_service:
        raise Refused("only jobs run again. To start a service, apply its spec.")
    if job.job.cron:
        raise Refused(f'it runs on a schedule. Try "tidelane edit {job.spec.name} --begin now".')
    if found.finished_ns is None:
        raise Refused(f"{job.name} has not ended. Wait for it, or cancel it.")
    indexes = [] if job.array_index is None else [job.array_index]
    if isinstance(found, JobArray) and not whole:
        jobs = await asyncio.to_thread(server.archive.jobs_of, found.id)
        indexes = [w.array_index or 0 for w in jobs if w.outcome is not WorkloadState.SUCCEEDED]
        if not indexes:
            raise Refused(f"every job of {job.name} succeeded. Add --all to run them again.")
    again = {"array_only": format_indexes(indexes) or None, "hold": None, "begin": None}
    [applied] = await server.submitter.submit(
        caller, [job.spec.written() | again], always_new=True, edited_from=spec_as_submitted(job)
    )
    view = workload_view(server, resolve_one(server, caller, applied.id or ""))
    return replace(view, warnings=applied.warnings)
