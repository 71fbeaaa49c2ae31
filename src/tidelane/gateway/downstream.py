"""The side of a proxy that faces its callers: an HTTP/1.1 server on httptools.

A framework would parse and frame every streamed token again. Here a handler gets the connection
itself, so that `upstream.py` can write to it the bytes that it reads.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from tidelane.gateway.messages import (
    HOP_BY_HOP,
    MAX_HEAD_BYTES,
    STATUS_LINES,
    Headers,
    Refusal,
    Response,
    encode_head,
    failure,
)

MAX_BODY_BYTES = 64 << 20
"""A request is held whole, so that another replica can take it if the first declines."""
MAX_HELD_BYTES = 256 << 20
"""For the bodies of all requests whose answer has not begun."""
SMALL_BODY_BYTES = 1 << 20
"""Larger bodies leave a quarter of `MAX_HELD_BYTES` alone, so that they cannot shut out prompts."""
READ_TIMEOUT_S = 60.0
"""For a request's head, and between two pieces of its body."""
KEEP_ALIVE_S = 3630.0
"""Longer than load balancers keep an idle connection, so that they are the ones to close it."""
LINGER_S = 10.0
"""How long a refused body is read and dropped. Closing on it would lose the refusal."""

log = logging.getLogger(__name__)

Handler = Callable[["Request"], Awaitable[Response | None]]
"""Returns None if it has answered through the connection. It is cancelled if the caller leaves."""


class _HeadTooLong(Exception):
    """Stops the parser."""


class Source(Protocol):
    """What is writing an answer to a caller."""

    def caller_blocked(self, blocked: bool) -> None: ...
    def caller_sent(self, data: bytes) -> None: ...


class Request:
    def __init__(self, connection: "Connection", method: str, target: str, headers: Headers):
        self.connection, self.method = connection, method
        self.target = target
        """The path and the query, as they were sent."""
        self.headers = headers
        """Without those that are hop-by-hop. They go upstream as the handler leaves them."""
        self.remote = connection.remote
        self.body = b""
        """Set by `read`, and dropped once the answer begins. A handler may replace it."""
        self.answer_headers: dict[str, str] = {}
        """Set on the answer, whoever gives it."""
        self.websocket = self.expects_continue = self.chunked = False
        self.keep_alive = self.http11 = True
        self.received = self.answering = self.answered = False
        self.pieces: list[bytes] = []
        self.held_bytes = 0

    async def read(self, timeout_s: float = READ_TIMEOUT_S) -> bytes:
        """Raises `Refusal` if the body is too large, cannot be held now, or stops coming."""
        connection = self.connection
        if not self.received:
            self._check_size(int(self.headers.get("Content-Length", 0)))
            if self.expects_continue:
                self.expects_continue = False
                connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not self.received:
            self._check_size(self.held_bytes)
            try:
                async with asyncio.timeout(timeout_s):
                    await connection.more()
            except TimeoutError:
                raise Refusal(408, "the request's body stopped coming.") from None
        if self.pieces:
            self._check_size(self.held_bytes)
            self.body, self.pieces = b"".join(self.pieces), []
        return self.body

    def begin_answer(self, first_line: str, headers: Headers) -> bytes:
        """Returns the head, for the caller of this to write with what it has of the body."""
        self.answering = True
        self.drop_body()
        if self.answer_headers:
            headers.update(self.answer_headers)
        if self.websocket or self.connection.server.draining:
            self.keep_alive = False
        if not self.keep_alive:
            headers.setdefault("Connection", "close")
        elif not self.http11:
            headers["Connection"] = "keep-alive"
        return encode_head(first_line, headers)

    def drop_body(self) -> None:
        self.connection.server.held_bytes -= self.held_bytes
        self.body, self.pieces, self.held_bytes = b"", [], 0

    def _check_size(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise Refusal(413, f"the request is above the limit of {MAX_BODY_BYTES >> 20}MiB.")
        limit = self.connection.server.max_held_bytes
        allowed = limit if size <= SMALL_BODY_BYTES else limit * 3 // 4
        if self.connection.server.held_bytes - self.held_bytes + size > allowed:
            message = f"the requests that are waiting fill the limit of {limit >> 20}MiB."
            raise Refusal(503, message, {"Retry-After": "1"})


class Connection(asyncio.Protocol):
    """One caller's connection. Its requests are answered in turn, by one task."""

    transport: asyncio.Transport

    def __init__(self, server: "Server") -> None:
        self.server = server
        self.source: Source | None = None
        self.blocked = False
        """Whether the caller has yet to read what it was sent."""
        self.requests: deque[Request] = deque()
        self.early_frames = b""
        """What came after a request for a WebSocket, and before its answer."""
        self.deadline_s = time.monotonic() + READ_TIMEOUT_S
        """When it is closed, unless it has a request by then."""
        self._parser: HttpRequestParser | None = HttpRequestParser(self)
        self._incoming: Request | None = None
        self._target, self._headers, self._hop_by_hop = b"", Headers(), Headers()
        self._head_bytes = 0
        """Read since the parser last gave anything up. It holds a header until that ends."""
        self._changed: asyncio.Future[None] | None = None
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.remote: str = (transport.get_extra_info("peername") or ("",))[0]
        self.secure = transport.get_extra_info("sslcontext") is not None
        self.server.connections.add(self)
        self._task = asyncio.create_task(self._serve())

    def connection_lost(self, _: Exception | None) -> None:
        self.server.connections.discard(self)
        if self.requests and self.requests[0].answered:
            self._wake()  # The handler has only its books to close.
        else:
            self._task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            self._receive_frames(data)
            return
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except HttpParserError as error:
            if not isinstance(error.__context__, _HeadTooLong):
                self._reject(400, f"the request is not valid HTTP: {error}.")
        if self._head_bytes > MAX_HEAD_BYTES:
            self._reject(431, f"the headers are above the limit of {MAX_HEAD_BYTES >> 10}KiB.")
        if len(self.requests) > 1 or (self._incoming and self._incoming.pieces):
            self.pause_reading()  # Until a handler asks for more.
        self._wake()

    def pause_writing(self) -> None:
        self.blocked = True
        if self.source:
            self.source.caller_blocked(True)

    def resume_writing(self) -> None:
        self.blocked = False
        if self.source:
            self.source.caller_blocked(False)
        self._wake()

    def pause_reading(self) -> None:
        if not (self._paused or self.transport.is_closing()):
            self._paused = True
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def more(self) -> asyncio.Future[None]:
        """Done when the caller has sent something, or has read what it was sent."""
        if len(self.requests) <= 1:
            self.resume_reading()
        self._changed = self.server.loop.create_future()
        return self._changed

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._incoming is None:  # Or else it is a trailer.
            key = name.decode()
            kept = self._hop_by_hop if key.lower() in HOP_BY_HOP else self._headers
            kept.add(key, value.decode("utf-8", "surrogateescape").rstrip(" \t"))

    def on_headers_complete(self) -> None:
        parser, hop_by_hop = self._parser, self._hop_by_hop
        assert parser
        target = self._target.decode("utf-8", "surrogateescape")
        long_read = self._head_bytes > MAX_HEAD_BYTES
        if long_read and len(encode_head(target, self._headers)) > MAX_HEAD_BYTES:
            raise _HeadTooLong
        request = Request(self, parser.get_method().decode(), target, self._headers)
        request.keep_alive = parser.should_keep_alive()
        request.http11 = parser.get_http_version() == "1.1"
        if hop_by_hop:
            request.chunked = "Transfer-Encoding" in hop_by_hop
            request.expects_continue = hop_by_hop.get("Expect", "").lower() == "100-continue"
            if request.method == "GET" and parser.should_upgrade():
                request.websocket = hop_by_hop.get("Upgrade", "").lower() == "websocket"
            hop_by_hop.clear()
        self._incoming, self._target, self._headers, self._head_bytes = request, b"", Headers(), 0
        self.requests.append(request)

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        if (request := self._incoming) and not request.answering:
            request.pieces.append(piece)
            request.held_bytes += len(piece)
            self.server.held_bytes += len(piece)

    def on_message_complete(self) -> None:
        assert self._incoming
        self._incoming.received, self._incoming = True, None

    def _upgrade(self, rest: bytes) -> None:
        request = self.requests[-1]
        if request.websocket:
            self._parser, self.early_frames = None, rest
        elif request.method == "CONNECT":
            self._reject(405, "this is not a forward proxy.")
        else:
            # Java's client offers h2c with every request, and the parser skips the body of such a
            # one. So it is parsed again without the offer.
            self.requests.pop()
            if request.chunked:
                request.headers["Transfer-Encoding"] = "chunked"
            if request.expects_continue:
                request.headers["Expect"] = "100-continue"
            if not request.keep_alive:
                request.headers["Connection"] = "close"
            self._parser = HttpRequestParser(self)
            first_line = f"{request.method} {request.target} HTTP/1.1"
            self._parser.feed_data(encode_head(first_line, request.headers))
            self.data_received(rest)

    def _receive_frames(self, data: bytes) -> None:
        if self.source and self.requests[0].websocket and self.requests[0].answering:
            self.source.caller_sent(data)
        else:
            self.early_frames += data
            self.pause_reading()

    def _reject(self, status: int, message: str) -> None:
        if not (self.transport.is_closing() or (self.requests and self.requests[0].answering)):
            request = Request(self, "GET", "", Headers())
            request.keep_alive = False
            self._respond(request, failure(status, message))
        self._parser = None
        self.transport.close()

    def _wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    async def _serve(self) -> None:
        try:
            while not self.transport.is_closing():
                if not self.requests:
                    await self.more()
                    continue
                request = self.requests[0]
                await self._answer(request)
                if self.blocked or not request.received:
                    await self._settle(request)
                self.requests.popleft()
                self.deadline_s = time.monotonic() + KEEP_ALIVE_S
                if not request.keep_alive:
                    break
        except TimeoutError:
            self.transport.abort()
        finally:
            while self.requests:
                self.requests.pop().drop_body()
            self.deadline_s = time.monotonic() + READ_TIMEOUT_S
            self.transport.close()

    async def _answer(self, request: Request) -> None:
        try:
            response = await self.server.handler(request)
        except Refusal as refusal:
            response = failure(refusal.status, refusal.message, refusal.headers)
        except Exception:
            log.exception("A %s request failed", request.method)
            response = failure(500, "the proxy failed. Its log has the cause.")
        if response and not request.answering:
            self._respond(request, response)
        elif not request.answered:
            # Ending the stream in good order would pass half an answer off as a whole one.
            self.transport.abort()

    def _respond(self, request: Request, response: Response) -> None:
        headers = Headers(response.headers)
        if response.status not in (204, 304):
            headers["Content-Length"] = str(len(response.body))
        if not request.received:
            request.keep_alive = False
        head = request.begin_answer(STATUS_LINES[response.status], headers)
        request.answered = True
        if not self.transport.is_closing():
            self.transport.write(head if request.method == "HEAD" else head + response.body)

    async def _settle(self, request: Request) -> None:
        """Wait for the caller to send the rest of its request, and to read its answer."""
        async with asyncio.timeout(LINGER_S):
            while not (request.received or self.transport.is_closing()):
                await self.more()
        while self.blocked and not self.transport.is_closing():
            async with asyncio.timeout(READ_TIMEOUT_S):
                await self.more()


class Server:
    def __init__(self, handler: Handler, max_held_bytes: int) -> None:
        self.handler, self.max_held_bytes = handler, max_held_bytes
        self.loop = asyncio.get_running_loop()
        self.connections: set[Connection] = set()
        self.held_bytes = 0
        self.draining = False
        """If so, every answer closes its connection."""

    async def accept(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._accepting = await self.loop.create_server(
            lambda: Connection(self), sock=listener, ssl=tls, backlog=2048
        )

    def stop_accepting(self) -> None:
        self._accepting.close()

    def busy_connections(self) -> set[Connection]:
        """Those with a request, or with the end of an answer still to be sent."""
        return {c for c in self.connections if c.requests or c.transport.get_write_buffer_size()}

    async def close_idle(self) -> None:
        while True:
            await asyncio.sleep(READ_TIMEOUT_S / 4)
            now_s = time.monotonic()
            for connection in list(self.connections):
                if not connection.requests and connection.deadline_s < now_s:
                    connection.transport.abort()


@asynccontextmanager
async def serving(
    handler: Handler,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    max_held_bytes: int = MAX_HELD_BYTES,
) -> AsyncIterator[Server]:
    server = Server(handler, max_held_bytes)
    await server.accept(listener, tls)
    closing_idle = asyncio.create_task(server.close_idle())
    try:
        yield server
    finally:
        server.stop_accepting()
        closing_idle.cancel()
        for connection in list(server.connections):
            connection.transport.abort()
        with suppress(asyncio.CancelledError):
            await closing_idle
