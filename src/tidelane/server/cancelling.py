"""Cancelling every job that matches a filter, a slice in each step."""

import asyncio
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tidelane.core.queries import ClusterState, has_started, is_active, representative, unmade_job
from tidelane.model.errors import Forbidden
from tidelane.model.events import CancelMany
from tidelane.model.identity import Identity
from tidelane.model.records import JobArray, Submitted, Workload, template_of
from tidelane.model.views import WorkloadView
from tidelane.server.acting import audit_item
from tidelane.server.context import Context
from tidelane.server.names import by_id
from tidelane.server.views import workload_view

JOBS_PER_SLICE = 64
EVERYONE = "*"


class CancelRequest(BaseModel):
    """A job must match all that is given. Services never match."""

    model_config = ConfigDict(extra="forbid")

    owner: str | None = None
    """The default is the caller. An admin may name another, or `*`."""
    name: Annotated[str, Field(max_length=256)] = "*"
    """A pattern such as `sweep-*`."""
    queue: str | None = None
    state: Literal["pending", "started"] | None = None
    labels: dict[str, str] = {}
    force: bool = False
    dry_run: bool = False


async def cancel_matching(
    server: Context, caller: Identity, request: CancelRequest
) -> list[WorkloadView]:
    owner = request.owner or caller.user
    if owner != caller.user and not caller.admin:
        raise Forbidden("only an admin may cancel the jobs of others.")
    # The pending go first, or they would start in the room that the others leave.
    ids = sorted(_candidates(server.state, owner, request), key=server.state.is_placed)
    views, left = list[WorkloadView](), iter(ids)
    while some := list(islice(left, JOBS_PER_SLICE)):
        # Nothing is awaited between this check and the step, so no job starts in between.
        state = server.state
        current = (state.submitted(id_) or unmade_job(state, id_) for id_ in some)
        found = [each for each in current if each and _matches(state, each, request)]
        if request.dry_run:
            await asyncio.sleep(0)
        else:
            await _cancel(server, caller, found, request.force)
        after = filter(None, (by_id(server.state, server.archive, each.id) for each in found))
        views += (workload_view(server, representative(server.state, each)) for each in after)
    return views


async def _cancel(server: Context, caller: Identity, found: list[Submitted], force: bool) -> None:
    event = CancelMany(tuple(each.id for each in found), f"cancelled by {caller.user}", force)
    items = [audit_item(template_of(each)) for each in found]
    await server.audit.ask(caller, "cancel", event, lambda _: items)


def _candidates(state: ClusterState, owner: str, request: CancelRequest) -> Iterator[str]:
    """An array counts as one, unless the filter could tell its jobs apart."""
    for (user, name), ids in state.by_name.groups.items():
        if owner in (user, EVERYONE) and fnmatchcase(name, request.name):
            for id_ in ids:
                array = state.arrays.get(id_)
                if array and _is_split(state, array, request):
                    yield from (f"{id_}.{i}" for i in array.template.job.array_indexes())
                else:
                    yield id_


def _is_split(state: ClusterState, array: JobArray, request: CancelRequest) -> bool:
    if request.state and state.placed_jobs(array.id):
        return True
    jobs = map(state.workloads.__getitem__, state.dependencies.unfinished[array.id])
    return bool(request.queue) and any(j.spec.queue != array.template.spec.queue for j in jobs)


def _matches(state: ClusterState, found: Submitted, request: CancelRequest) -> bool:
    job = template_of(found)
    if job.is_service or found.finished_ns is not None or not (request.force or is_active(found)):
        return False
    jobs = [found] if isinstance(found, Workload) else state.placed_jobs(found.id)
    started = any(has_started(state, each) for each in jobs)
    return (
        request.queue in (None, job.spec.queue)
        and request.state in (None, "started" if started else "pending")
        and request.labels.items() <= job.spec.labels.items()
    )
