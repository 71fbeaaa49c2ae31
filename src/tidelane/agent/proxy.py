"""The proxy in front of a node's work. A request for a replica sets off the reflex here."""

import asyncio
import hmac
from functools import partial

from tidelane.agent import tunnels
from tidelane.agent.accounts import account_of
from tidelane.agent.listeners import users_listening_on
from tidelane.agent.processes import Process
from tidelane.agent.replica import Replica
from tidelane.agent.shells import Shells
from tidelane.agent.tasks import Tasks
from tidelane.gateway.downstream import Request
from tidelane.gateway.handover import hand_over
from tidelane.gateway.messages import Refusal, Response, failure
from tidelane.gateway.upstream import Observer, Outcome, Upstreams
from tidelane.model.identity import digest
from tidelane.model.protocol import (
    ALLOCATION_HEADER,
    DECLINED_HEADER,
    NODE_ERROR_HEADER,
    PROBE_HEADER,
    PROXY_KEY_HEADER,
    REQUEST_TIMEOUT_NS,
    TIMEOUT_HEADER,
)
from tidelane.model.shell import EXEC_PREFIX, NOTICE_PREFIX, PORT_PREFIX
from tidelane.model.units import SECOND

GATEWAY_LEAD_S = 1.0
"""The gateway times out this much sooner, since it can tell whether the caller was at fault."""


class _Progress(Observer):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def body(self, piece: bytes) -> bytes:
        self._replica.progressed()
        return piece

    def end(self, outcome: Outcome) -> None:
        if outcome is Outcome.COMPLETE:
            self._replica.progressed()


class Proxy:
    def __init__(self, tasks: Tasks, key: str) -> None:
        self._tasks, self._upstreams, self._shells = tasks, Upstreams(), Shells()
        # Gateways face the world, so they get only a digest of the key, which opens no shell.
        self._server_key, self._gateway_key = key.encode(), digest(key).encode()

    async def handle(self, request: Request) -> Response | None:
        key = request.headers.pop(PROXY_KEY_HEADER, "").encode(errors="replace")
        from_server = hmac.compare_digest(key, self._server_key)
        if not (from_server or hmac.compare_digest(key, self._gateway_key)):
            return _declined(403, "call services through the gateway.")
        wanted = request.headers.pop(ALLOCATION_HEADER, "")
        if from_server and wanted.startswith((EXEC_PREFIX, NOTICE_PREFIX, PORT_PREFIX)):
            return await self._for_server(request, wanted)
        task = self._tasks.by_id.get(wanted)
        if task and task.running and (port := task.assignment.launch.spec.port):
            url, owner = f"http://{task.running.host}:{port}", task.assignment.launch.owner
            if isinstance(task.running, Process) and await asyncio.to_thread(_taken, port, owner):
                message = f"another user has port {port} on this node. Give the job another."
                return failure(502, message)
            return await self._for_port(request, url)
        return await self._for_replica(request, wanted)

    async def _for_replica(self, request: Request, allocation: str) -> Response | None:
        named_ns = request.headers.pop(TIMEOUT_HEADER, "")
        timeout_ns = int(named_ns) if named_ns.isdecimal() else REQUEST_TIMEOUT_NS
        timeout_s = timeout_ns / SECOND + GATEWAY_LEAD_S
        try:
            await request.read(timeout_s)
        except Refusal as refusal:
            return _declined(503, refusal.message)
        task = self._tasks.by_id.get(allocation)
        if not (task and (replica := task.replica) and replica.accepting) or task.interceptor:
            return _declined(503, "this replica takes no more requests.")
        if replica.hides(request.target):
            return _node_error(404, "this path is not open to the callers of a model server.")
        forward = partial(self._upstreams.forward, request, replica.url, request.target, timeout_s)
        if request.headers.pop(PROBE_HEADER, None) and request.method in ("GET", "HEAD"):
            outcome = await forward()
        else:
            with replica.handling():
                async with self._tasks.reflex.clearing(task.assignment.launch.devices):
                    outcome = await forward(_Progress(replica))
        if request.answering:
            return None
        if outcome in (Outcome.UNREACHABLE, Outcome.DECLINED):
            return _declined(503, "this replica is not listening.")
        if outcome is Outcome.TIMED_OUT:
            return _node_error(504, "the replica sent nothing within its request_timeout.")
        return _node_error(502, "the replica dropped the connection.")

    async def _for_port(self, request: Request, url: str) -> Response | None:
        """It pauses nobody, and a notebook's WebSocket is idle for hours, so it has no time-out."""
        await request.read()
        await self._upstreams.forward(request, url, request.target, None)
        if request.answering:
            return None
        return failure(502, "the job does not answer on its port. See its log.")

    async def _for_server(self, request: Request, wanted: str) -> Response | None:
        task = self._tasks.by_id.get(wanted.partition(":")[2])
        if task is None or task.running is None:
            return _declined(503, "it does not run on this node.")
        if wanted.startswith(EXEC_PREFIX):
            await hand_over(request, partial(self._shells.serve, task=task))
            return None
        if wanted.startswith(PORT_PREFIX):
            port = int(request.target.removeprefix("/"))
            await hand_over(request, partial(tunnels.serve, running=task.running, port=port))
            return None
        await self._shells.tell(task, (await request.read()).decode())
        return Response(204)


def _taken(port: int, owner: str) -> bool:
    """Naming a port must not be a way into whatever a neighbour runs on it."""
    account = account_of(owner)
    return account is not None and bool(users_listening_on(port) - {account.uid})


def _node_error(status: int, message: str) -> Response:
    return failure(status, message, {NODE_ERROR_HEADER: message})


def _declined(status: int, message: str) -> Response:
    return failure(status, message, {DECLINED_HEADER: "1"})
