"""Getting into a running job: by a browser to its port, by a shell, or by a forwarded port."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

import aiohttp
import msgspec
from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect

from tidelane.core.queries import status_of
from tidelane.host.daemon import race
from tidelane.model.errors import Refused, TidelaneError, Unavailable
from tidelane.model.identity import LINK_PARAMETER, WHOLE_PATH, Identity, Role, digest, link_for
from tidelane.model.records import Allocation, Workload
from tidelane.model.shell import EXEC_PREFIX, PORT_PREFIX, Exit
from tidelane.model.states import Stage
from tidelane.pools.hosting import Caller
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
    await _serve(server, socket, name, rank, None)


@router.websocket("/{name}/ports/{port}")
async def forward(
    server: Server, socket: WebSocket, name: str, port: str, rank: int | None = None
) -> None:
    await _serve(server, socket, name, rank, port)


async def _serve(
    server: Context, socket: WebSocket, name: str, rank: int | None, port: str | None
) -> None:
    """Its frames are those of `model/shell.py`, which only the node or the pod's provider reads."""

    async def receive() -> bytes:
        return (await socket.receive()).get("bytes") or b""

    await socket.accept()
    # Starlette raises RuntimeError for a send that follows the other side's close.
    with suppress(WebSocketDisconnect, RuntimeError, ConnectionError):
        try:
            member = _admitted(server, await identify(socket), name, rank, port)
            host = server.hosting.hosts.get(server.state.nodes[member.node].pool)
            attach = host.attach if host else partial(_through_agent, server)
            await attach(member, int(port) if port else None, Caller(receive, socket.send_bytes))
        except (TidelaneError, msgspec.DecodeError) as error:
            await socket.send_bytes(msgspec.msgpack.encode(Exit(1, str(error))))
        await socket.close()


def _admitted(
    server: Context, caller: Identity, name: str, rank: int | None, port: str | None
) -> Allocation:
    action = "port-forward" if port else "exec"
    with server.audit.request(caller, action, f"workloads/{name}"):
        job = resolve_one(server, _MAY_ENTER.checked(caller), name)
        check_owns(caller, job)
        if port and not (len(port) <= 5 and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise Refused(f'"{port}" is not a port. Write a number from 1 to 65535.')
        member = _running(server, job, rank)
        detail = f"id {job.id} of {job.owner} on {member.node}" + (f", port {port}" if port else "")
        server.audit.note(
            caller, action, [AuditItem(f"{job.spec.type}/{job.name}", "entered", detail)]
        )
        return member


def _running(server: Context, job: Workload, rank: int | None) -> Allocation:
    members = [m for m in server.state.members(job.id) if rank in (None, m.rank)]
    if running := [m for m in members if m.stage is Stage.RUNNING]:
        return running[0]
    if server.state.members(job.id) and not members:
        raise Refused(f'{job.name} has no rank {rank}. See "tidelane describe {job.id}".')
    raise Refused(f"{job.name} is {status_of(server.state, job)[0]}. It must be running.")


async def _through_agent(
    server: Context, member: Allocation, port: int | None, caller: Caller
) -> None:
    async def inward(node: aiohttp.ClientWebSocketResponse) -> None:
        while data := await caller.receive():
            # The command may end with input unread, and its last output must still get out.
            with suppress(ConnectionError):
                await node.send_bytes(data)

    async def outward(node: aiohttp.ClientWebSocketResponse) -> None:
        async for message in node:
            if message.type is aiohttp.WSMsgType.BINARY:
                await caller.send(message.data)

    async with agent_session(server.state, member, PORT_PREFIX if port else EXEC_PREFIX) as session:
        try:
            node = await session.ws_connect(str(port or ""))
        except aiohttp.WSServerHandshakeError:
            raise Unavailable(
                f"the agent of {member.node} declined: the job has ended, or the agent is too old."
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(
                f"the server cannot reach the agent of {member.node} ({type(error).__name__}). "
                "Check that agent's --listen and --advertise-url."
            ) from None
        await race(inward(node), outward(node))
        await node.close()
