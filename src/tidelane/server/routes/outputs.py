"""A job's declared outputs, on their way from its node and to its owner."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import StreamingResponse

from tidelane.formats.file_archive import CHUNK_BYTES, END, spans_below
from tidelane.model.errors import NotFound, Refused
from tidelane.model.identity import Identity, Role
from tidelane.model.records import JobArray, Workload, template_of
from tidelane.server.auth.roles import Member, Needs, check_owns
from tidelane.server.context import Context, Server
from tidelane.server.names import resolve

router = APIRouter(prefix="/api/v1", tags=["workloads"])

POLL_S = 0.05
Node = Annotated[Identity, Depends(Needs(Role.AGENT, Role.ADMIN), scope="function")]


@router.get("/workloads/{name}/outputs", response_class=StreamingResponse)
async def outputs(
    server: Server, caller: Member, name: str, path: str = ".", rank: int = 0
) -> StreamingResponse:
    """What was kept at or below `path`, as a tar archive. It waits for those on their way."""
    job = resolve(server, caller, name)
    check_owns(caller, template_of(job))
    if isinstance(job, JobArray):
        raise Refused(f'this is an array. Name one of its jobs, such as "{job.job_at(0).id}".')
    archive = await _archive_of(server, job, rank)
    if not (spans := await asyncio.to_thread(spans_below, archive, PurePosixPath(path))):
        raise NotFound(f'{job.name} kept no "{path}". Its outputs: {", ".join(job.job.outputs)}.')
    headers = {"Content-Length": str(sum(map(len, spans)) + len(END))}
    return StreamingResponse(_read(archive.open("rb"), spans), 200, headers, "application/x-tar")


@router.post("/outputs/of/{allocation}", include_in_schema=False)
async def announce_outputs(server: Server, caller: Node, allocation: str) -> int:
    """Returns how many bytes the node may send."""
    server.outputs.expect(None if caller.admin else caller.user, allocation)
    server.audit.note(caller, "send outputs")
    return server.outputs.max_bytes


@router.put("/outputs/of/{allocation}", status_code=204, include_in_schema=False)
async def send_outputs(
    server: Server,
    caller: Node,
    allocation: str,
    request: Request,
    offset: Annotated[int, Query(ge=0)] = 0,
    last: bool = False,
) -> None:
    node = None if caller.admin else caller.user
    await server.outputs.receive(node, allocation, offset, await request.body(), last)
    server.audit.note(caller, "send outputs")


async def _archive_of(server: Context, job: Workload, rank: int) -> Path:
    if job.is_service or not job.job.outputs:
        raise NotFound(
            f"{job.name} declares no outputs, so its files can be copied only while it runs. "
            'To keep some, write a line like "outputs: [model.pt, results]".'
        )
    while server.outputs.are_on_their_way(job.id):
        await asyncio.sleep(POLL_S)
    if archive := server.outputs.files_of(job.id).latest(rank):
        return archive
    raise NotFound(
        f"the server has no outputs of {job.name}{f' for rank {rank}' if rank else ''}. They are "
        f'sent when it ends, and kept as long as its log. See "tidelane logs {job.id}".'
    )


def _read(archive: IO[bytes], spans: Sequence[range]) -> Iterator[bytes]:
    """Starlette runs this in a thread."""
    with archive:
        for span in spans:
            archive.seek(span.start)
            for start in span[::CHUNK_BYTES]:
                yield archive.read(min(CHUNK_BYTES, span.stop - start))
    yield END
