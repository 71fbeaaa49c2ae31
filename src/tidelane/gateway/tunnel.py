"""Passing on an exchange with a job's port, be it a request or a WebSocket."""

from collections.abc import Callable

import aiohttp
from aiohttp import WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from tidelane.gateway import relay
from tidelane.gateway.downstream import MAX_BODY_BYTES
from tidelane.host.daemon import race

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse

_PROTOCOLS = "Sec-WebSocket-Protocol"
_UNSENDABLE_CODES = (None, 0, 1005, 1006, 1015)


async def pass_on(
    request: web.BaseRequest,
    session: aiohttp.ClientSession,
    url: str,
    headers: CIMultiDict[str],
    opened: Callable[[web.WebSocketResponse], None] = lambda _: None,
) -> web.StreamResponse:
    try:
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await _join_sockets(request, session, url, headers, opened)
        if (body := await relay.read_body(request)) is None:
            limit = MAX_BODY_BYTES >> 20
            return relay.failure(413, f"the request is above the limit of {limit}MiB.")
        async with await relay.send(session, request.method, url, headers, body) as answer:
            return await relay.pass_back(request, answer)
    except aiohttp.WSServerHandshakeError as error:
        return relay.failure(max(error.status, 400), "the job took no WebSocket at this path.")
    except aiohttp.ClientError:
        return relay.failure(502, "the job does not answer on its port. See its log.")


async def _join_sockets(
    request: web.BaseRequest,
    session: aiohttp.ClientSession,
    url: str,
    headers: CIMultiDict[str],
    opened: Callable[[web.WebSocketResponse], None],
) -> web.StreamResponse:
    offered = [name.strip() for name in headers.get(_PROTOCOLS, "").split(",") if name.strip()]
    own = CIMultiDict(
        (k, v) for k, v in headers.items() if not k.lower().startswith("sec-websocket")
    )
    limit = MAX_BODY_BYTES
    async with session.ws_connect(
        URL(url, encoded=True), headers=own, protocols=offered, max_msg_size=limit, autoping=False
    ) as inner:
        chosen = [inner.protocol] if inner.protocol else []
        outer = web.WebSocketResponse(
            protocols=chosen, max_msg_size=limit, compress=False, autoping=False
        )
        await outer.prepare(request)
        opened(outer)
        await race(_pump(outer, inner), _pump(inner, outer))
        code = next((s.close_code for s in (inner, outer) if s.closed), None)
        for socket in (outer, inner):
            await socket.close(code=1011 if code in _UNSENDABLE_CODES else code or 1000)
    return outer


async def _pump(source: Socket, sink: Socket) -> None:
    try:
        async for message in source:
            if message.type is WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is not WSMsgType.ERROR:
                await sink.send_frame(bytes(message.data), message.type)
    except ConnectionError:
        return
