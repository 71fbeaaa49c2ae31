"""The proxy in front of a node's work. A request for a replica sets off the reflex here."""

import asyncio
import hmac

import aiohttp
from aiohttp import web

from tidelane.agent.accounts import account_of
from tidelane.agent.listeners import users_listening_on
from tidelane.agent.processes import Process
from tidelane.agent.shells import Shells
from tidelane.agent.tasks import Tasks
from tidelane.gateway import relay, tunnel
from tidelane.model.identity import digest
from tidelane.model.protocol import ALLOCATION_HEADER, DECLINED_HEADER, PROXY_KEY_HEADER
from tidelane.model.shell import EXEC_PREFIX, NOTICE_PREFIX


class Proxy:
    def __init__(self, tasks: Tasks, session: aiohttp.ClientSession, key: str) -> None:
        self._tasks, self._session, self._shells = tasks, session, Shells()
        # Gateways face the world, so they get only a digest of the key, which opens no shell.
        self._server_key, self._gateway_key = key.encode(), digest(key).encode()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = relay.end_to_end(request.headers)
        key = headers.pop(PROXY_KEY_HEADER, "").encode(errors="replace")
        from_server = hmac.compare_digest(key, self._server_key)
        if not (from_server or hmac.compare_digest(key, self._gateway_key)):
            return _declined(403, "call services through the gateway.")
        wanted = headers.pop(ALLOCATION_HEADER, "")
        if from_server and wanted.startswith((EXEC_PREFIX, NOTICE_PREFIX)):
            return await self._for_server(request, wanted)
        task = self._tasks.by_id.get(wanted)
        if task and task.running and (port := task.assignment.launch.spec.port):
            url, owner = (
                f"http://{task.running.host}:{port}{request.raw_path}",
                task.assignment.launch.owner,
            )
            if isinstance(task.running, Process) and await asyncio.to_thread(_taken, port, owner):
                message = f"another user has port {port} on this node. Give the job another."
                return relay.failure(502, message)
            return await tunnel.pass_on(request, self._session, url, headers)
        body = await relay.read_body(request)
        if not (task and (replica := task.replica) and replica.accepting and body is not None):
            return _declined(503, "this replica takes no more requests.")
        if replica.hides(request.raw_path):
            return relay.failure(404, "this path is not open to the callers of a model server.")
        url = replica.url + request.raw_path
        with replica.handling():
            async with self._tasks.reflex.clearing(task.assignment.launch.devices):
                try:
                    async with await relay.send(
                        self._session, request.method, url, headers, body
                    ) as answer:
                        return await relay.pass_back(request, answer)
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                    return _declined(503, "this replica is not listening.")
                except aiohttp.ClientError:
                    return relay.failure(502, "the replica dropped the connection.")

    async def _for_server(self, request: web.BaseRequest, wanted: str) -> web.StreamResponse:
        task = self._tasks.by_id.get(wanted.partition(":")[2])
        if task is None or task.running is None:
            return _declined(503, "it does not run on this node.")
        if wanted.startswith(EXEC_PREFIX):
            return await self._shells.serve(request, task)
        await self._shells.tell(task, await request.text())
        return web.Response(status=204)


def _taken(port: int, owner: str) -> bool:
    """Naming a port must not be a way into whatever a neighbour runs on it."""
    account = account_of(owner)
    return account is not None and bool(users_listening_on(port) - {account.uid})


def _declined(status: int, message: str) -> web.Response:
    return relay.failure(status, message, {DECLINED_HEADER: "1"})
