"""Looking at workloads and acting on them. In a path, `owner/name` is spelled `owner:name`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from tidelane.core.queries import explain, explain_array
from tidelane.model.events import Cancel, Event, SetHeld
from tidelane.model.identity import Identity
from tidelane.model.records import Workload
from tidelane.model.views import Explanation, WorkloadDetail, WorkloadView
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import Member, Viewer, check_owns, owns
from tidelane.server.context import Context, Server
from tidelane.server.names import by_id, resolve, telling
from tidelane.server.views import workload_detail, workload_view

router = APIRouter(prefix="/api/v1/workloads", tags=["workloads"])


@router.get("")
async def workloads(
    server: Server,
    _: Viewer,
    finished: bool = False,
    limit: Annotated[int, Query(ge=0, le=100_000)] = 10_000,
) -> list[WorkloadView]:
    """What has not ended and, with `finished`, the last `limit` that have. Oldest first."""
    found = [w for w in server.state.workloads.values() if w.finished_ns is None]
    found += server.archive.recent(limit) if finished else []
    found.sort(key=lambda workload: (workload.submitted_ns, workload.number))
    return [workload_view(server, workload) for workload in found]


@router.get("/{name}")
async def describe(server: Server, caller: Viewer, name: str) -> WorkloadDetail:
    """Its state, allocations and timeline. Only its owner and admins see its spec."""
    workload = telling(resolve(server, caller, name))
    return workload_detail(server, workload, with_spec=owns(caller, workload))


@router.get("/{name}/why")
async def why(server: Server, caller: Viewer, name: str) -> Explanation:
    found = resolve(server, caller, name)
    return explain_array(server.state, found) if found[1:] else explain(server.state, found[0])


@router.get("/{name}/wait")
async def wait(
    server: Server, caller: Viewer, name: str, timeout: Annotated[float, Query(ge=0, le=600)] = 20
) -> WorkloadView:
    """Answers when it has ended, or after `timeout` seconds with its state then."""
    found = resolve(server, caller, name)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            for workload in found:
                live = server.state.workloads.get(workload.id)
                if live and live.finished_ns is None:
                    await server.completions.wait(workload.id)
    return _fresh_view(server, found)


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
    check_owns(caller, found[0])

    async def chunks(unwanted: int) -> AsyncIterator[bytes]:
        for workload in found:
            async for chunk in server.logs.read(workload.id, follow, rank):
                if unwanted < len(chunk):
                    yield chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)

    headers = {"X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chunks(skip), media_type="text/plain", headers=headers)


@router.post("/{name}/cancel")
async def cancel(server: Server, caller: Member, name: str) -> WorkloadView:
    return await _act(
        server, caller, "cancel", name, lambda id_: Cancel(id_, f"cancelled by {caller.user}")
    )


@router.post("/{name}/pause")
async def pause(server: Server, caller: Member, name: str) -> WorkloadView:
    """Stop its processes. It keeps its GPUs."""
    return await _act(server, caller, "pause", name, lambda id_: SetHeld(id_, True))


@router.post("/{name}/resume")
async def resume(server: Server, caller: Member, name: str) -> WorkloadView:
    return await _act(server, caller, "resume", name, lambda id_: SetHeld(id_, False))


async def _act(
    server: Context, caller: Identity, action: str, name: str, event: Callable[[str], Event]
) -> WorkloadView:
    found = resolve(server, caller, name)
    check_owns(caller, found[0])
    *others, last = [workload for workload in found if not workload.outcome] or found[:1]
    for workload in others:
        server.cluster.post(event(workload.id))
    item = AuditItem(
        f"{last.spec.type}/{last.spec.name}",
        "done",
        f"id {last.array or last.id} of {last.owner}",
    )
    await server.audit.ask(caller, action, event(last.id), lambda _: [item])
    return _fresh_view(server, found)


def _fresh_view(server: Context, found: list[Workload]) -> WorkloadView:
    fresh = [
        w if w.finished_ns else server.state.workloads.get(w.id) or by_id(server, w.id)[0]
        for w in found
    ]
    return workload_view(server, telling(fresh))
