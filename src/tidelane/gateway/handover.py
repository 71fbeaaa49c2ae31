"""Giving a caller's connection to aiohttp, for a WebSocket that ends in this process."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from tidelane.gateway.downstream import Request
from tidelane.gateway.messages import Refusal, encode_head


async def hand_over(
    request: Request, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
) -> None:
    """Returns when the handler has answered this request and the connection has closed."""
    if not request.websocket:
        raise Refusal(400, "this takes only a WebSocket.")
    connection, headers = request.connection, request.headers
    headers.update(Connection="Upgrade", Upgrade="websocket")
    head = encode_head(f"{request.method} {request.target} HTTP/1.1", headers)
    closed = asyncio.Event()

    async def handle_one(taken: web.BaseRequest) -> web.StreamResponse:
        response = await handler(taken)
        response.force_close()
        return response

    class Protocol(web.RequestHandler):
        def connection_lost(self, error: BaseException | None) -> None:
            super().connection_lost(error)
            closed.set()

    server = web.Server(handle_one, handler_cancellation=True)
    protocol = Protocol(server, loop=connection.server.loop)
    request.answering = request.answered = True
    if connection.transport.is_closing():
        return
    connection.resume_reading()
    connection.transport.set_protocol(protocol)
    protocol.connection_made(connection.transport)
    protocol.data_received(head + connection.early_frames)
    await closed.wait()
    connection.connection_lost(None)
