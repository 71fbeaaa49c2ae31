"""Passing an exchange with a job's port on through aiohttp. Services take `upstream.py`."""

import ssl
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from tidelane.gateway.downstream import MAX_BODY_BYTES
from tidelane.gateway.messages import HOP_BY_HOP
from tidelane.gateway.upstream import CONNECT_S, MAX_IDLE_S


def upstream_session(tls: ssl.SSLContext | bool = True) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=MAX_IDLE_S),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in HOP_BY_HOP)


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
