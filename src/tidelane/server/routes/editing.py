"""Changing one's mind about jobs."""

from typing import Annotated, Any

from fastapi import APIRouter, Body

from tidelane.model.views import WorkloadView
from tidelane.server.acting import edit_job, rerun_job, set_hold
from tidelane.server.auth.roles import Member
from tidelane.server.cancelling import CancelRequest, cancel_matching
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1", tags=["workloads"])


@router.post("/workloads/{name}/hold")
async def hold(server: Server, caller: Member, name: str) -> WorkloadView:
    """Keep it from starting until it is released. If it runs, it goes on."""
    return await set_hold(server, caller, name, True)


@router.post("/workloads/{name}/release")
async def release(server: Server, caller: Member, name: str) -> WorkloadView:
    """Only an admin can lift the hold that an admin has put on another's job."""
    return await set_hold(server, caller, name, False)


@router.post("/workloads/{name}/edit")
async def edit(
    server: Server, caller: Member, name: str, fields: Annotated[dict[str, Any], Body()]
) -> WorkloadView:
    """Give `priority`, `queue`, `max_duration`, `begin` or `retries` anew. Null removes one."""
    return await edit_job(server, caller, name, fields)


@router.post("/workloads/{name}/rerun")
async def rerun(server: Server, caller: Member, name: str, whole: bool = False) -> WorkloadView:
    """Submit an ended job again. Of an array, only what did not succeed, unless `whole`."""
    return await rerun_job(server, caller, name, whole)


@router.post("/jobs/cancel")
async def cancel_jobs(server: Server, caller: Member, body: CancelRequest) -> list[WorkloadView]:
    """Cancel every job that matches. One job stands for an array that is cancelled whole."""
    return await cancel_matching(server, caller, body)
