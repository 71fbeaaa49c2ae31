"""Stands in for a notebook: it says what it was sent, and echoes on a WebSocket."""

import os

from aiohttp import web


async def handle(request):
    socket = web.WebSocketResponse(protocols=["kernel"])
    if not socket.can_prepare(request):
        return web.json_response({"path": request.path_qs, "headers": dict(request.headers)})
    await socket.prepare(request)
    async for message in socket:
        await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(
            message.data
        )
    return socket


if __name__ == "__main__":
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=int(os.environ["PORT"]))
