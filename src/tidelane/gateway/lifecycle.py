"""What a load balancer sees of a gateway: its probes, and a stop that cuts no stream."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from tidelane.gateway.downstream import Handler, Request, Server
from tidelane.gateway.messages import Response, failure, json_response

POLL_S = 0.05
PROBE_PATHS = ("/healthz", "/readyz", "/health")
"""Load tools check the last, since model servers have it."""


class Lifecycle:
    def __init__(self, handler: Handler, routed: asyncio.Event) -> None:
        self._handler, self._routed = handler, routed
        self.stopping = asyncio.Event()

    def handle(self, request: Request) -> Awaitable[Response | None]:
        path = request.target.partition("?")[0]
        return self._probe(path) if path in PROBE_PATHS else self._handler(request)

    async def _probe(self, path: str) -> Response:
        if path == "/healthz":
            return json_response(200, {"status": "ok"})
        if self.stopping.is_set():
            return failure(503, "the gateway is stopping.")
        if not self._routed.is_set():
            return failure(503, "the gateway has not yet heard from the server.")
        return json_response(200, {"status": "ready"})

    def stop_when_closed(self, pipe: int) -> None:
        def closed() -> None:
            asyncio.get_running_loop().remove_reader(pipe)
            self.stopping.set()

        asyncio.get_running_loop().add_reader(pipe, closed)

    async def drain(self, server: Server, delay_s: float, timeout_s: float) -> None:
        """New requests are served for as long as earlier ones keep the process alive anyway."""
        server.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(delay_s + timeout_s):
                await asyncio.sleep(delay_s)
                earlier = server.busy_connections()
                while earlier & server.busy_connections():
                    await asyncio.sleep(POLL_S)
                server.stop_accepting()
                while server.busy_connections():
                    await asyncio.sleep(POLL_S)
