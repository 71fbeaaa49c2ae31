"""Workdirs on their way from a user's machine to a node."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import count
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request
from fastapi.responses import StreamingResponse

from tidelane.formats.workdir_archive import MAX_ARCHIVE_BYTES, MAX_BYTES
from tidelane.model.errors import NotFound, Refused
from tidelane.model.identity import Identity, Role
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.specs.upload import DIGEST
from tidelane.model.units import DAY
from tidelane.server.auth.roles import Member, Needs, Viewer
from tidelane.server.context import Server
from tidelane.store.uploads import PART_BYTES, Uploads

router = APIRouter(prefix="/api/v1/uploads", tags=["uploads"])

KEEP_UNUSED_NS = 7 * DAY
Digest = Annotated[str, Path(pattern=DIGEST)]
Node = Annotated[Identity, Depends(Needs(Role.AGENT, Role.ADMIN))]


@dataclass(frozen=True)
class UploadNeed:
    needed: bool
    """Whether some pool's nodes share no file system with users."""


@router.get("")
async def need(server: Server, _: Viewer) -> UploadNeed:
    return UploadNeed(not all(pool.shared_files for pool in server.state.declared(PoolSpec)))


@router.post("/{digest}/keep")
async def keep(server: Server, caller: Member, digest: Digest) -> bool:
    """Whether the caller has uploaded this already. If so, it is kept for another week."""
    return Uploads(server.database).touch(caller.user, digest, time.time_ns())


@router.put("/{digest}", status_code=204)
async def upload(server: Server, caller: Member, digest: Digest, request: Request) -> None:
    """The body is a gzipped tar archive, and `digest` its SHA-256."""
    body, found = bytearray(), hashlib.sha256()
    async for chunk in request.stream():
        body += chunk
        found.update(chunk)
        if len(body) > MAX_ARCHIVE_BYTES:
            raise Refused(f"the upload is above the limit of {MAX_BYTES >> 20}MiB.")
    if not body or found.hexdigest() != digest:
        raise Refused("the upload does not match its digest. Send it again.")
    uploads, now_ns = Uploads(server.database), time.time_ns()
    for start in reversed(range(0, len(body), PART_BYTES)):
        data = bytes(body[start : start + PART_BYTES])
        uploads.write(caller.user, digest, start // PART_BYTES, data, now_ns)
        await asyncio.sleep(0.001)
    workloads = server.state.workloads.values()
    in_use = {(w.owner, w.spec.snapshot) for w in workloads}
    in_use |= {(w.owner, revision.spec.snapshot) for w in workloads for revision in w.revisions}
    for _ in range(2):  # More go than come.
        uploads.forget_one(now_ns - KEEP_UNUSED_NS, in_use)


@router.get("/of/{allocation}", include_in_schema=False)
async def download(server: Server, caller: Node, allocation: str) -> StreamingResponse:
    """A node gets the code of the work that is placed on it, and no other."""
    placed = server.state.allocations.get(allocation)
    if placed is None or not (caller.admin or placed.node == caller.user):
        raise NotFound("no such work is placed on this node.")
    workload, uploads = server.state.workloads[placed.workload], Uploads(server.database)
    key = workload.owner, workload.spec.snapshot or ""
    if not uploads.touch(*key, time.time_ns()):
        raise NotFound("its snapshot is not on the server. Apply it again from its folder.")

    async def parts() -> AsyncIterator[bytes]:
        for part in count():
            if (data := uploads.read(*key, part)) is None:
                return
            yield data
            await asyncio.sleep(0)

    return StreamingResponse(parts(), media_type="application/gzip")
