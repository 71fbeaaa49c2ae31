"""Looking at workloads and acting on them. In a path, `owner/name` is spelled `owner:name`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from tidelane.core.queries import explain, explain_array, representative
from tidelane.model.events import Cancel, SetHeld
from tidelane.model.records import JobArray, template_of
from tidelane.model.views import Explanation, WorkloadDetail, WorkloadView
from tidelane.server.acting import act
from tidelane.server.auth.roles import Member, Viewer, check_owns, owns
from tidelane.server.context import Server
from tidelane.server.listing import listing
from tidelane.server.names import resolve, resolve_one
from tidelane.server.views import workload_detail, workload_view

router = APIRouter(prefix="/api/v1/workloads", tags=["workloads"])


@router.get("", response_model=list[WorkloadView])
async def workloads(
    server: Server,
    _: Viewer,
    finished: bool = False,
    limit: Annotated[int, Query(ge=0, le=100_000)] = 10_000,
) -> StreamingResponse:
    """What has not ended and, with `finished`, the last `limit` that have. Oldest first."""
    views = listing(server, limit if finished else 0)
    return StreamingResponse(views, media_type="application/json")


@router.get("/{name}")
async def describe(server: Server, caller: Viewer, name: str) -> WorkloadDetail:
    """Its state, allocations and timeline. Only its owner and admins see its spec."""
    workload = resolve_one(server, caller, name)
    return workload_detail(server, workload, with_spec=owns(caller, workload))


@router.get("/{name}/why")
async def why(server: Server, caller: Viewer, name: str) -> Explanation:
    found = resolve(server, caller, name)
    if isinstance(found, JobArray) and found.size > 1:
        return explain_array(server.state, found)
    return explain(server.state, representative(server.state, found))


@router.get("/{name}/wait")
async def wait(
    server: Server, caller: Viewer, name: str, timeout: Annotated[float, Query(ge=0, le=600)] = 20
) -> WorkloadView:
    """Answers when it has ended, or after `timeout` seconds with its state then."""
    found = resolve(server, caller, name)
    if found.finished_ns is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await server.completions.wait(found.id)
    return workload_view(server, resolve_one(server, caller, found.id))


@router.get("/{name}/logs", response_class=StreamingResponse)
async def logs(
    server: Server,
    caller: Viewer,
    name: str,
    follow: bool = False,
    rank: int | None = None,
    skip: Annotated[int, Query(ge=0)] = 0,
) -> StreamingResponse:
    """Its standard output and error, less the first `skip` bytes."""
    found = resolve(server, caller, name)
    check_owns(caller, template_of(found))
    jobs = map(found.job_at, range(found.size)) if isinstance(found, JobArray) else [found]

    async def chunks(unwanted: int) -> AsyncIterator[bytes]:
        for workload in jobs:
            await asyncio.sleep(0)  # The scheduler shares this thread.
            async for chunk in server.logs.read(workload.id, follow, rank):
                if unwanted < len(chunk):
                    yield chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)

    headers = {"X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chunks(skip), media_type="text/plain", headers=headers)


@router.post("/{name}/cancel")
async def cancel(server: Server, caller: Member, name: str, force: bool = False) -> WorkloadView:
    """With `force` it is killed without its grace, even if it is stopping already."""
    reason = f"cancelled by {caller.user}"
    return await act(server, caller, "cancel", name, lambda id_: Cancel(id_, reason, force))


@router.post("/{name}/pause")
async def pause(server: Server, caller: Member, name: str) -> WorkloadView:
    """Stop its processes. It keeps its GPUs."""
    return await act(server, caller, "pause", name, lambda id_: SetHeld(id_, True))


@router.post("/{name}/resume")
async def resume(server: Server, caller: Member, name: str) -> WorkloadView:
    return await act(server, caller, "resume", name, lambda id_: SetHeld(id_, False))
