"""Passing one HTTP exchange on, unchanged and as it comes. The gateway and the nodes both do it."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

MAX_BODY_BYTES = 64 << 20
"""A request is held whole, so that another replica can take it if the first declines."""
CONNECT_S = 1.0

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer"}
    | {"transfer-encoding", "upgrade", "expect"}
)

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def upstream_session(tls: ssl.SSLContext | bool = True) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Idle connections are dropped before the five seconds at which uvicorn drops them.
        connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


@asynccontextmanager
async def serving(
    handler: Handler, listener: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    server = web.Server(handler, handler_cancellation=True, access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls).start()
    try:
        yield
    finally:
        await asyncio.shield(runner.cleanup())


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in _HOP_BY_HOP)


def failure(status: int, message: str, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)


async def read_body(request: web.BaseRequest) -> bytes | None:
    """None if it is above the limit."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return None
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    while request.can_read_body:
        body += await request.content.readany()
        if len(body) > MAX_BODY_BYTES:
            return None
    return bytes(body)


async def send(
    session: aiohttp.ClientSession, method: str, url: str, headers: Mapping[str, str], body: bytes
) -> aiohttp.ClientResponse:
    return await session.request(
        method, URL(url, encoded=True), headers=headers, data=body or None, allow_redirects=False
    )


async def pass_back(request: web.BaseRequest, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    """Each piece goes out as it arrives, so that server-sent events are not held up."""
    headers = end_to_end(answer.headers)
    if answer.content.is_eof():
        return web.Response(status=answer.status, headers=headers, body=await answer.read())
    response = web.StreamResponse(status=answer.status, headers=headers)
    try:
        await response.prepare(request)
        async for piece in answer.content.iter_any():
            await response.write(piece)
        await response.write_eof()
    except (aiohttp.ClientError, ConnectionError):
        # Ending the stream in good order would pass half an answer off as a whole one.
        if request.transport:
            request.transport.abort()
    return response
