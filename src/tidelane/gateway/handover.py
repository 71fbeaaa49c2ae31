"""Giving a caller's connection to aiohttp, for the exchanges that need its WebSocket messages."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from tidelane.gateway.downstream import Request
from tidelane.gateway.messages import encode_head


async def hand_over(
    request: Request, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
) -> None:
    """Returns when the handler has answered this request and the connection has closed."""
    connection, headers = request.connection, request.headers
    if request.chunked:
        headers["Content-Length"] = str(len(await request.read()))
    if request.expects_continue:
        headers["Expect"] = "100-continue"
    if request.websocket:
        headers.update(Connection="Upgrade", Upgrade="websocket")
    else:
        headers["Connection"] = "close"
    first_line = f"{request.method} {request.target} HTTP/{'1.1' if request.http11 else '1.0'}"
    received = [request.body, *request.pieces, connection.early_frames]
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
    protocol = Protocol(server, loop=connection.server.loop, access_log=None, auto_decompress=False)
    request.drop_body()
    request.received = request.answering = request.answered = True
    if connection.transport.is_closing():
        return
    connection.resume_reading()
    connection.transport.set_protocol(protocol)
    protocol.connection_made(connection.transport)
    protocol.data_received(b"".join([encode_head(first_line, headers), *received]))
    await closed.wait()
    connection.connection_lost(None)
