"""The door in front of a node's replicas, where a request sets off the reflex."""

import hmac

import aiohttp
from aiohttp import web

from tidelane.agent.tasks import Tasks
from tidelane.gateway import relay
from tidelane.model.protocol import ALLOCATION_HEADER, DECLINED_HEADER, PROXY_KEY_HEADER


class Proxy:
    def __init__(self, tasks: Tasks, session: aiohttp.ClientSession, key: str) -> None:
        self._tasks, self._session, self._key = tasks, session, key.encode()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = relay.end_to_end(request.headers)
        key = headers.pop(PROXY_KEY_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(key, self._key):
            return _declined(403, "call services through the gateway.")
        body = await relay.read_body(request)
        task = self._tasks.by_id.get(headers.pop(ALLOCATION_HEADER, ""))
        if not (task and (replica := task.replica) and replica.accepting and body is not None):
            return _declined(503, "this replica takes no more requests.")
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


def _declined(status: int, message: str) -> web.Response:
    return relay.failure(status, message, {DECLINED_HEADER: "1"})
