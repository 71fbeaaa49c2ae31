"""Looking at workloads and acting on them. In a path, `owner/name` is spelled `owner:name`."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import StringConstraints

from tidelane.core.queries import explain, explain_array, representative
from tidelane.model.events import Cancel, SetHeld
from tidelane.model.identity import Identity
from tidelane.model.log_pieces import MAX_POSITIONS, LogPiece, LogReader
from tidelane.model.records import JobArray, Workload, template_of
from tidelane.model.views import Explanation, WorkloadDetail, WorkloadView
from tidelane.server.acting import act
from tidelane.server.auth.roles import Member, Viewer, check_owns, owns
from tidelane.server.context import Context, Server
from tidelane.server.listing import listing
from tidelane.server.names import resolve, resolve_one
from tidelane.server.views import workload_detail, workload_view

router = APIRouter(prefix="/api/v1/workloads", tags=["workloads"])

LogPosition = Annotated[str, StringConstraints(pattern=r"^[^:]+:[0-9]{1,12}$")]
_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}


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
    jobs, reader = _jobs_to_read(server, caller, name), LogReader()

    async def chunks(unwanted: int) -> AsyncIterator[bytes]:
        async for piece in _pieces(server, jobs, follow, rank, {}):
            chunk = reader.news(piece)
            if unwanted < len(chunk):
                yield chunk[unwanted:]
            unwanted = max(unwanted - len(chunk), 0)

    return StreamingResponse(chunks(skip), media_type="text/plain", headers=_NO_SNIFFING)


@router.get("/{name}/logs/pieces", response_class=StreamingResponse)
async def log_pieces(
    server: Server,
    caller: Viewer,
    name: str,
    after: Annotated[list[LogPosition], Query(default_factory=list, max_length=MAX_POSITIONS)],
    follow: bool = False,
    rank: int | None = None,
    tail: Annotated[int | None, Query(ge=0)] = None,
) -> StreamingResponse:
    """The same as JSON Lines of `log`, `offset` and `data` in base64, to go on from after a cut.

    Each `after`, written `LOG:OFFSET`, leaves out the start of one log. `tail` leaves out all but
    so many of the bytes that a job has written until now.
    """
    jobs = _jobs_to_read(server, caller, name)
    offsets = {log: int(offset) for log, offset in (each.split(":") for each in after)}
    pieces = _pieces(server, jobs, follow, rank, offsets, tail)
    lines = (msgspec.json.encode(piece) + b"\n" async for piece in pieces)
    return StreamingResponse(lines, media_type="application/jsonl", headers=_NO_SNIFFING)


def _jobs_to_read(server: Context, caller: Identity, name: str) -> Iterable[Workload]:
    found = resolve(server, caller, name)
    check_owns(caller, template_of(found))
    return map(found.job_at, range(found.size)) if isinstance(found, JobArray) else [found]


async def _pieces(
    server: Context,
    jobs: Iterable[Workload],
    follow: bool,
    rank: int | None,
    offsets: dict[str, int],
    tail: int | None = None,
) -> AsyncIterator[LogPiece]:
    for job in jobs:
        await asyncio.sleep(0)  # The scheduler shares this thread.
        last = {} if tail is None else server.logs.last_bytes(job.id, tail)
        starts = offsets | {log: max(start, offsets.get(log, 0)) for log, start in last.items()}
        async for piece in server.logs.read(job.id, follow, rank, starts):
            yield piece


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
