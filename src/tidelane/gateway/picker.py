"""The endpoint picker of the Gateway API Inference Extension: Envoy asks, and Tidelane chooses.

The endpoint that it names is a node's proxy and never the replica, so that the pause still works.
"""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import (
    add_ExternalProcessorServicer_to_server,
)
from yarl import URL

from tidelane.gateway.attempt import Attempt
from tidelane.gateway.balancer import Eligible, ServiceBalancer, ServiceGone
from tidelane.gateway.calls import Call
from tidelane.gateway.downstream import MAX_BODY_BYTES, MAX_HELD_BYTES, READ_TIMEOUT_S
from tidelane.gateway.ext_proc import Ended, Exchange
from tidelane.gateway.messages import Headers, Refusal
from tidelane.gateway.ports import hide_credentials
from tidelane.gateway.router import MAX_WAITING, Router
from tidelane.model.errors import Refused
from tidelane.model.protocol import (
    ALLOCATION_HEADER,
    DECLINED_HEADER,
    PROXY_KEY_HEADER,
    TIMEOUT_HEADER,
    Endpoint,
)
from tidelane.model.units import SECOND, roughly

ADDRESS_TTL_S = 30
_RETRY = {"Retry-After": "1"}


@asynccontextmanager
async def serving(
    router: Router, host: str, port: int, share_port: bool, drain_s: float
) -> AsyncIterator[None]:
    server = grpc.aio.server(options=[("grpc.so_reuseport", share_port)])
    add_ExternalProcessorServicer_to_server(Picker(router), server)
    try:
        server.add_insecure_port(_join(host, port))
    except RuntimeError:
        message = f"--picker-port: cannot listen on {_join(host, port)}. Choose another port."
        raise Refused(message) from None
    await server.start()
    try:
        yield
        await server.stop(drain_s)
    finally:
        await server.stop(None)


class Picker:
    def __init__(self, router: Router) -> None:
        self.router = router
        self.held_bytes = 0
        self._addresses: dict[str, tuple[str, float]] = {}
        """By the URL of a node's proxy: `ip:port`, and until when that is trusted."""

    async def Process(self, _: object, context: Any) -> None:
        exchange = Exchange(context)
        with suppress(Ended):
            headers = await exchange.read_headers("request")
            await _Request(self, exchange, headers).serve()

    async def address_of(self, endpoint: Endpoint) -> str:
        """The protocol has no place for host names."""
        address, until_s = self._addresses.get(endpoint.url, ("", 0))
        if until_s < time.monotonic():
            url, resolve = URL(endpoint.url), asyncio.get_running_loop().getaddrinfo
            found = await resolve(url.host, url.port, type=socket.SOCK_STREAM)
            *_, (host, port, *_) = min(found, key=lambda each: each[0] != socket.AF_INET)
            address = _join(str(host), int(port))
            self._addresses[endpoint.url] = address, time.monotonic() + ADDRESS_TTL_S
        return address

    async def within(self, subset: list[str], endpoints: tuple[Endpoint, ...]) -> Eligible:
        urls = {each.url for each in endpoints if await self.address_of(each) in subset}
        if not urls:
            raise Refusal(503, "no ready replica is in the proxy's subset of endpoints.", _RETRY)
        return lambda endpoint: endpoint.url in urls


class _Request:
    def __init__(self, picker: Picker, exchange: Exchange, headers: Headers) -> None:
        self._picker, self._exchange, self._headers = picker, exchange, headers
        self._began_s = time.monotonic()
        remote = headers.get("x-forwarded-for", "").rpartition(",")[2].strip()
        method, path = headers.get(":method", ""), headers.get(":path", "")
        headers["host"] = headers.get(":authority", "")
        self._call: Call = picker.router.calls.begin(method, path, headers, remote)
        self._held_bytes = 0
        self._answering = False

    async def serve(self) -> None:
        call = self._call
        try:
            if not self._exchange.full_duplex:
                raise Refusal(500, "set both body modes of ext_proc to FULL_DUPLEX_STREAMED.")
            if not call.reply:
                call.take_body(await self._read_body())
            if not call.reply:
                await self._route()
        except Refusal as refusal:
            if self._answering:  # Ending in good order would pass half an answer off as whole.
                await self._exchange.abort(refusal.message)
            call.failure(refusal.status, refusal.message, refusal.headers)
        finally:
            self._hold(-self._held_bytes)
            call.finish()
        if call.reply:
            await self._exchange.send_reply(call.reply)

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        self._picker.held_bytes += size

    async def _read_body(self) -> bytes:
        body, pieces = bytearray(), self._exchange.read_body("request")
        try:
            while piece := await asyncio.wait_for(anext(pieces, b""), READ_TIMEOUT_S):
                body += piece
                self._hold(len(piece))
                if len(body) > MAX_BODY_BYTES:
                    limit = MAX_BODY_BYTES >> 20
                    raise Refusal(413, f"the request is above the limit of {limit}MiB.")
                if self._picker.held_bytes > MAX_HELD_BYTES:
                    raise Refusal(503, "too many bytes of requests are waiting.", _RETRY)
        except TimeoutError:
            raise Refusal(408, "the body of the request stopped coming.") from None
        return bytes(body)

    async def _route(self) -> None:
        call, router = self._call, self._picker.router
        if call.probe:
            await self._send_to(call.probe)
            await self._pass_back(await self._exchange.read_headers("response"), None)
            return
        if (balancer := router.balancers.get(call.route.prefix)) is None:
            raise _deleted()
        async with AsyncExitStack() as stack:
            stack.enter_context(balancer.counting())
            if call.route.auth:
                await stack.enter_async_context(router.watch.while_valid(call.caller.digest))
            # Envoy says nothing before the answer's head, unless the caller hangs up.
            head = asyncio.ensure_future(self._exchange.read_headers("response"))
            stack.callback(head.cancel)
            attempt = stack.enter_context(await self._pick(balancer, head))
            try:
                async with asyncio.timeout(None) as lost:
                    attempt.on_lost = partial(_expire, lost)
                    await self._send_to(attempt.endpoint)
                    await self._pass_back(await head, attempt)
            except (TimeoutError, socket.gaierror):
                attempt.fail()
                if not self._answering:
                    balancer.refused(502, self._began_s)
                raise Refusal(502, "the replica's node cannot be reached.", _RETRY) from None

    async def _pick(self, balancer: ServiceBalancer, head: asyncio.Future[Headers]) -> Attempt:
        route, subset, began_s = balancer.route, self._exchange.subset, self._began_s
        eligible = None if subset is None else await self._picker.within(subset, route.endpoints)
        if attempt := balancer.try_pick(began_s, self._call.body, eligible):
            return attempt
        if balancer.load > MAX_WAITING + len(route.endpoints) * route.concurrency:
            balancer.refused(429, began_s)
            raise Refusal(429, f"more than {MAX_WAITING} requests are waiting.", _RETRY)
        left_s = began_s + route.queue_timeout_ns / SECOND - time.monotonic()
        try:
            async with asyncio.timeout(left_s) as waiting:
                head.add_done_callback(stop_waiting := partial(_expire, waiting))
                try:
                    return await balancer.pick(began_s, self._call.body, eligible)
                finally:
                    head.remove_done_callback(stop_waiting)
        except ServiceGone:
            raise _deleted() from None
        except TimeoutError:
            if head.done():
                raise Ended from head.exception()
            balancer.refused(503, began_s)
            waited = roughly(route.queue_timeout_ns)
            raise Refusal(503, f"no replica was free within {waited}.", _RETRY) from None

    async def _send_to(self, endpoint: Endpoint) -> None:
        call, exchange, headers = self._call, self._exchange, self._headers
        changes = call.request_headers | {
            ":path": call.target,
            PROXY_KEY_HEADER: endpoint.key,
            ALLOCATION_HEADER: endpoint.allocation,
            TIMEOUT_HEADER: str(call.route.request_timeout_ns),
        }
        if "cookie" in headers:
            hide_credentials(headers, {})
            changes["cookie"] = headers.get("cookie")
        if exchange.has_body["request"]:
            changes["content-length"] = str(len(call.body))
        await exchange.send_headers("request", changes, await self._picker.address_of(endpoint))
        await exchange.send_body("request", call.body)
        await exchange.send_end("request")
        self._hold(-self._held_bytes)

    async def _pass_back(self, headers: Headers, attempt: Attempt | None) -> None:
        call, exchange, status = self._call, self._exchange, int(headers[":status"])
        if attempt and DECLINED_HEADER in headers:
            attempt.decline()
            raise Refusal(503, "the chosen replica takes no more requests.", _RETRY)
        if attempt:
            attempt.head(status)
        meter = call.answered(status, headers.get("content-type", ""))
        rewriter = meter if meter and meter.rewrites else None
        self._answering = True
        changes = call.response_headers | ({"content-length": None} if rewriter else {})
        await exchange.send_headers("response", changes)
        async for piece in exchange.read_body("response"):
            if attempt:
                attempt.data()
            metered = meter.feed(piece) if meter else piece
            await exchange.send_body("response", metered if rewriter else piece)
        tail = meter.flush() if meter else b""
        if attempt:
            attempt.end()
        await exchange.send_body("response", tail if rewriter else b"")
        await exchange.send_end("response")


def _expire(timeout: asyncio.Timeout, *_: object) -> None:
    with suppress(RuntimeError):  # It has expired or ended already.
        timeout.reschedule(0)


def _deleted() -> Refusal:
    return Refusal(404, "the service was deleted while this request waited.")


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
