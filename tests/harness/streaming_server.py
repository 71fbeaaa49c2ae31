"""A replica with a WebSocket that echoes, and an answer that never ends."""

import os

from aiohttp import web


async def echo(request):
    socket = web.WebSocketResponse(protocols=["realtime"])
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(message.data)
    return socket


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request)
    while True:
        await response.write(bytes(1 << 20))


async def health(_):
    return web.Response()


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.get("/ws", echo), web.get("/endless", endless), web.get("/{_:.*}", health)])
    web.run_app(app, host="127.0.0.1", port=int(os.environ["PORT"]), print=None)
