"""Getting into a running job: by a browser to its port, or by a shell."""

from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

import aiohttp
import msgspec
from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect

from tidelane.core.queries import status_of
from tidelane.host.daemon import race
from tidelane.model.errors import Refused, TidelaneError, Unavailable
from tidelane.model.identity import LINK_PARAMETER, WHOLE_PATH, Identity, Role, digest, link_for
from tidelane.model.records import Allocation, Workload
from tidelane.model.shell import EXEC_PREFIX, Exit
from tidelane.model.states import Stage
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.roles import Member, Needs, check_owns, identify, token_of
from tidelane.server.context import Context, Server
from tidelane.server.links.gateways import endpoint_of, prefix_of
from tidelane.server.links.node_client import agent_session
from tidelane.server.names import resolve_one

router = APIRouter(prefix="/api/v1/workloads", tags=["workloads"])

_MAY_ENTER = Needs(Role.MEMBER, Role.ADMIN)


@dataclass(frozen=True)
class Link:
    url: str


@router.get("/{name}/link")
async def link(server: Server, caller: Member, name: str, request: Request) -> Link:
    """A URL that signs a browser in to the job's port, for as long as the caller's token lasts."""
    job = resolve_one(server, caller, name)
    check_owns(caller, job)
    if job.is_service or not job.job.port:
        raise Refused(f'{job.name} is no job with a port. Add one to its spec, like "port: 8888".')
    key = endpoint_of(server.state, _running(server, job, None)).key
    if not server.gateways.url:
        raise Unavailable('no gateway has joined. Start one with "tidelane gateway".')
    start = WHOLE_PATH if "TIDELANE_BASE_URL" in f"{job.spec.setup} {job.spec.run}" else "/"
    query = f"{LINK_PARAMETER}={link_for(digest(token_of(request)), job.id, key)}"
    return Link(f"{server.gateways.url}{quote(prefix_of(job), '/@+')}{start}?{query}")


@router.websocket("/{name}/exec")
async def enter(server: Server, socket: WebSocket, name: str, rank: int | None = None) -> None:
    """Its frames are those of `model/shell.py`, which only the node reads."""
    await socket.accept()
    # Starlette raises RuntimeError for a send that follows the other side's close.
    with suppress(WebSocketDisconnect, RuntimeError, ConnectionError):
        try:
            await _join(server, socket, _admitted(server, await identify(socket), name, rank))
        except TidelaneError as error:
            await socket.send_bytes(msgspec.msgpack.encode(Exit(1, str(error))))
        await socket.close()


def _admitted(server: Context, caller: Identity, name: str, rank: int | None) -> Allocation:
    with server.audit.request(caller, "exec", f"workloads/{name}"):
        job = resolve_one(server, _MAY_ENTER.checked(caller), name)
        check_owns(caller, job)
        member = _running(server, job, rank)
        detail = f"id {job.id} of {job.owner} on {member.node}"
        server.audit.note(
            caller, "exec", [AuditItem(f"{job.spec.type}/{job.name}", "entered", detail)]
        )
        return member


def _running(server: Context, job: Workload, rank: int | None) -> Allocation:
    members = [m for m in server.state.members(job.id) if rank in (None, m.rank)]
    if running := [m for m in members if m.stage is Stage.RUNNING]:
        return running[0]
    if server.state.members(job.id) and not members:
        raise Refused(f'{job.name} has no rank {rank}. See "tidelane describe {job.id}".')
    raise Refused(f"{job.name} is {status_of(server.state, job)[0]}. It must be running.")


async def _join(server: Context, caller: WebSocket, member: Allocation) -> None:
    async def inward(node: aiohttp.ClientWebSocketResponse) -> None:
        while data := (await caller.receive()).get("bytes"):
            # The command may end with input unread, and its last output must still get out.
            with suppress(ConnectionError):
                await node.send_bytes(data)

    async def outward(node: aiohttp.ClientWebSocketResponse) -> None:
        async for message in node:
            if message.type is aiohttp.WSMsgType.BINARY:
                await caller.send_bytes(message.data)

    async with agent_session(server.state, member, EXEC_PREFIX) as session:
        try:
            node = await session.ws_connect("")
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(
                f"the server cannot reach the agent of {member.node} ({type(error).__name__}). "
                "Check that agent's --listen and --advertise-url."
            ) from None
        await race(inward(node), outward(node))
        await node.close()
