"""The side of a proxy that faces the replicas: it sends a request on and relays the answer.

The answer's bytes go to the caller as they were read, in the callback that read them. The parser
only watches, to find the end and to show the body to an observer.
"""

import asyncio
import re
import socket
import ssl
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from functools import partial
from typing import cast
from urllib.parse import urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from tidelane.gateway.downstream import Request
from tidelane.gateway.messages import (
    HOP_BY_HOP,
    LAST_CHUNK,
    MAX_HEAD_BYTES,
    STATUS_LINES,
    Headers,
    encode_chunk,
    encode_head,
)
from tidelane.host.listening import has_pin, unchecked
from tidelane.model.protocol import DECLINED_HEADER

CONNECT_S = 1.0
MAX_IDLE_S = 4.0
"""Idle connections are dropped before the five seconds at which uvicorn drops them."""
CUT_OFF_S = 10
"""How long another machine may acknowledge nothing, neither data nor keep-alive probes."""
CHECK_EVERY_S = 0.25
"""One timer looks at all time-outs, since one for each exchange would slow every request."""
SAFE_TO_REPEAT = frozenset({"GET", "HEAD", "OPTIONS"})

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_END_TO_END_HEADER = re.compile(rf"\n(?!(?ai:{'|'.join(HOP_BY_HOP)}):)([^:\r]+):[ \t]*([^\r]*)")
_CHUNKED = re.compile(r"\ntransfer-encoding:[^\r]*chunked[ \t]*\r", re.ASCII | re.IGNORECASE)


class Outcome(Enum):
    COMPLETE = auto()
    DECLINED = auto()
    """The node did not give it to the replica, so it can go to another."""
    UNREACHABLE = auto()
    """Nothing was sent, so it can go to another."""
    DROPPED = auto()
    """The connection was lost or aborted. The replica may have acted on the request."""
    TIMED_OUT = auto()
    """The replica made no progress."""
    CALLER_STALLED = auto()
    """The caller did not read."""
    CALLER_LEFT = auto()


class Observer:
    """Sees one exchange. Its methods run for every token, so they must be quick."""

    rewrites = False
    """If true after `head`, the caller gets what `body` and `tail` return, framed anew."""

    def head(self, status: int, headers: Headers) -> None:
        """The answer begins. The headers may be changed. A declined request has no head."""

    def body(self, piece: bytes) -> bytes:
        """A piece of the body, without HTTP's framing. It may end in the middle of an event."""
        return piece

    def tail(self) -> bytes:
        """What a rewriting observer has held back, at the end of a complete body."""
        return b""

    def end(self, outcome: Outcome) -> None:
        """Called once for each `forward`, however it ends."""


class Upstreams:
    """Connections to replicas or nodes, which are kept open between requests."""

    def __init__(
        self,
        tls: ssl.SSLContext | None = None,
        *,
        remote: bool = False,
        dial: Callable[[str, int], Awaitable[socket.socket]] | None = None,
    ) -> None:
        """`dial` makes the connections, where they must come from another network namespace."""
        self._tls, self._remote, self._dial = tls, remote, dial
        self._idle: defaultdict[str, list[_Connection]] = defaultdict(list)
        self._exchanges: dict[_Exchange, str] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    async def forward(
        self,
        request: Request,
        url: str,
        target: str,
        timeout_s: float | None,
        observer: Observer | None = None,
        replica: str = "",
    ) -> Outcome:
        """Send a request that has been read, and relay the answer or the WebSocket to its end.

        Afterwards `request.answering` tells whether the caller was sent anything. If it was not,
        the request can be forwarded again or refused.
        """
        outcome = Outcome.CALLER_LEFT
        try:
            while True:
                reused = self._take_idle(url)
                if (connection := reused or await self._connect(url)) is None:
                    outcome = Outcome.UNREACHABLE
                    return outcome
                exchange = _Exchange(request, connection, timeout_s, observer)
                self._exchanges[exchange] = replica
                self._timer = self._timer or self._loop.call_later(CHECK_EVERY_S, self._check)
                try:
                    outcome = await exchange.send(target)
                finally:
                    del self._exchanges[exchange]
                    exchange.finish(Outcome.CALLER_LEFT)
                if not connection.transport.is_closing():
                    self._keep_idle(url, connection)
                # The other end may have closed an idle connection just as it was taken.
                stale = reused and connection.lost and not exchange.heard
                if not (stale and request.method in SAFE_TO_REPEAT):
                    return outcome
        finally:
            if observer:
                observer.end(outcome)

    def abort(self, replica: str, *, answering_too: bool = True) -> None:
        """End the exchanges with a replica as `DROPPED`."""
        for exchange, other in self._exchanges.items():
            if other == replica and (answering_too or not exchange.heard):
                exchange.finish(Outcome.DROPPED)

    def _take_idle(self, url: str) -> "_Connection | None":
        idle = self._idle.get(url)
        while idle:
            if not (connection := idle.pop()).transport.is_closing():
                return connection
        return None

    def _keep_idle(self, url: str, connection: "_Connection") -> None:
        connection.idle_since_s = time.monotonic()
        self._idle[url].append(connection)

    def _check(self) -> None:
        now_s = time.monotonic()
        for exchange in self._exchanges:
            exchange.check_progress(now_s)
        self._close_idle(now_s - MAX_IDLE_S)
        needed = self._exchanges or self._idle
        self._timer = self._loop.call_later(CHECK_EVERY_S, self._check) if needed else None

    def _close_idle(self, oldest_s: float) -> None:
        for url, idle in list(self._idle.items()):
            while idle and idle[0].idle_since_s < oldest_s:
                idle.pop(0).transport.close()
            if not idle:
                del self._idle[url]

    async def _connect(self, url: str) -> "_Connection | None":
        parts = urlsplit(url)
        secure, pin = parts.scheme == "https", parts.fragment
        host, port = parts.hostname or "", parts.port or (443 if secure else 80)
        protocol = partial(_Connection, parts.netloc, parts.path)
        try:
            async with asyncio.timeout(CONNECT_S):
                if self._dial:
                    opening = self._loop.create_connection(
                        protocol, sock=await self._dial(host, port)
                    )
                else:
                    tls = unchecked() if pin else (self._tls or True) if secure else None
                    opening = self._loop.create_connection(protocol, host, port, ssl=tls)
                transport, connection = await opening
            if pin and not has_pin(transport.get_extra_info("ssl_object"), pin):
                transport.abort()
                return None
            if self._remote:
                _detect_cut_off(transport.get_extra_info("socket"))
        except OSError:
            return None
        return None if connection.lost else connection


def _detect_cut_off(sock: socket.socket) -> None:
    """A node's kernel answers these however busy its replica is, unless the node is gone."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, CUT_OFF_S * 1000)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, host: str, base_path: str) -> None:
        self.host, self.base_path = host, base_path
        self.exchange: _Exchange | None = None
        self.idle_since_s = 0.0
        self.lost = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.exchange:
            self.exchange.receive(data)
        else:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        if self.exchange:
            self.lost = True
            self.exchange.upstream_closed(error)

    def pause_writing(self) -> None:
        if self.exchange:
            self.exchange.upstream_blocked(True)

    def resume_writing(self) -> None:
        if self.exchange:
            self.exchange.upstream_blocked(False)


class _Exchange:
    """One request and its answer. `receive` is the method for the part that is now being read."""

    def __init__(
        self,
        request: Request,
        upstream: _Connection,
        timeout_s: float | None,
        observer: Observer | None,
    ) -> None:
        self._request, self._upstream, self._observer = request, upstream, observer
        self._caller = request.connection.transport
        self._ended: asyncio.Future[Outcome] = request.connection.server.loop.create_future()
        self._timeout_s, self._progress_s = timeout_s, time.monotonic()
        self._unsent_bytes = 0
        self._head = b""
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = HttpResponseParser(self)
        self._chunked = self._ends_at_close = self._writes_chunks = False
        self._parsed = self._reusable = self._finished = False
        self.heard = False
        self.receive = self._receive_head

    def send(self, target: str) -> asyncio.Future[Outcome]:
        request, upstream = self._request, self._upstream
        headers, body = request.headers, request.body
        upstream.exchange = request.connection.source = self
        headers.setdefault("Host", upstream.host)
        if body or request.method not in SAFE_TO_REPEAT or "Content-Length" in headers:
            headers["Content-Length"] = str(len(body))
        if request.websocket:
            headers.update(Connection="Upgrade", Upgrade="websocket")
        head = encode_head(f"{request.method} {upstream.base_path}{target} HTTP/1.1", headers)
        upstream.transport.write(head)
        upstream.transport.write(body)  # uvloop sends both in one call.
        return self._ended

    def finish(self, outcome: Outcome) -> None:
        if self._finished:
            return
        self._finished = True
        connection, upstream = self._request.connection, self._upstream.transport
        self._upstream.exchange = connection.source = None
        self._request.answered = outcome is Outcome.COMPLETE
        if not (self._request.answered and self._reusable) or upstream.get_write_buffer_size():
            upstream.abort()  # This is also how a model server learns to stop generating.
        elif connection.blocked:
            upstream.resume_reading()
        if not self._ended.done():
            self._ended.set_result(outcome)
        del self._parser, self.receive  # Both refer back to this, and would wait for the collector.

    def on_message_begin(self) -> None:
        if self._parsed:  # The next caller on this connection would take it for their own.
            raise HttpParserError("a second answer to one request")

    def on_message_complete(self) -> None:
        self._parsed = True

    def upstream_closed(self, error: Exception | None) -> None:
        if self._ends_at_close and error is None:
            self._parsed = True
            self.receive(b"")
        else:
            self.finish(Outcome.DROPPED)

    def upstream_blocked(self, blocked: bool) -> None:
        if self._request.websocket:
            connection = self._request.connection
            (connection.pause_reading if blocked else connection.resume_reading)()

    def caller_blocked(self, blocked: bool) -> None:
        self._progress_s = time.monotonic()
        if not (upstream := self._upstream.transport).is_closing():
            (upstream.pause_reading if blocked else upstream.resume_reading)()

    def caller_sent(self, data: bytes) -> None:
        self._progress_s = time.monotonic()
        if not self._upstream.transport.is_closing():
            self._upstream.transport.write(data)

    def _receive_head(self, data: bytes) -> None:
        self.heard, self._progress_s = True, time.monotonic()
        data = self._head + data
        if not (found := _END_OF_HEAD.search(data)):
            self._head = data
            if len(data) > MAX_HEAD_BYTES:
                self.finish(Outcome.DROPPED)
            return
        head, rest = data[: found.end()], data[found.end() :]
        # Scripts end lines with a line feed alone, which RFC 9112 lets a recipient accept.
        head = head.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
        try:
            self._parser.feed_data(head)
        except HttpParserUpgrade:
            pass
        except HttpParserError:
            self.finish(Outcome.DROPPED)
            return
        status = self._parser.get_status_code()
        # The parser has checked the head. A callback for each header would cost more than this.
        text = head.decode("utf-8", "surrogateescape")
        headers = Headers(_END_TO_END_HEADER.findall(text))
        if DECLINED_HEADER in headers:
            self.finish(Outcome.DECLINED)
        elif status >= 200 or (status == 101 and self._request.websocket):
            self._chunked = "Content-Length" not in headers and bool(_CHUNKED.search(text))
            self._begin_answer(status, headers, rest)
        else:  # An interim answer, such as 103.
            self._head, self._parsed = b"", False
            self._parser = HttpResponseParser(self)
            self._receive_head(rest)

    def _begin_answer(self, status: int, headers: Headers, rest: bytes) -> None:
        request, observer = self._request, self._observer
        self._reusable = status != 101 and self._parser.should_keep_alive()
        sized = "Content-Length" in headers
        if observer:
            observer.head(status, headers)
        self.receive = self._pass_on
        if status == 101:
            headers.update(Connection="Upgrade", Upgrade="websocket")
            self.receive, self._ends_at_close, self._parsed = self._write, True, False
        elif request.method == "HEAD" or status in (204, 304):
            self._reusable &= not rest  # More of a body that should not exist may follow.
            self.receive, self._parsed, rest = self._write, True, b""
        else:
            self._ends_at_close = not (sized or self._chunked)
            if not sized or (observer and observer.rewrites):
                headers.popall("Content-Length", None)
                self._writes_chunks = request.http11
                if request.http11:
                    headers["Transfer-Encoding"] = "chunked"
                else:
                    request.keep_alive = False
            if not (self._writes_chunks and self._chunked) or (observer and observer.rewrites):
                self.receive = self._frame_anew
        head = request.begin_answer(STATUS_LINES.get(status) or f"HTTP/1.1 {status} ", headers)
        self._head = head
        self.receive(rest)
        if status == 101 and not self._finished:
            request.connection.resume_reading()
            self.caller_sent(request.connection.early_frames)

    def _pass_on(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except HttpParserError:
            self.finish(Outcome.DROPPED)
            return
        if self._observer:
            for piece in self._pieces:
                self._observer.body(piece)
        self._pieces.clear()
        self._write(data)

    def _frame_anew(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except HttpParserError:
            if not self._parsed:
                self.finish(Outcome.DROPPED)
                return
            self._reusable = False
        body = b"".join(self._pieces)
        self._pieces.clear()
        if observer := self._observer:
            rewritten = observer.body(body) if body else b""
            if observer.rewrites:
                body = rewritten + observer.tail() if self._parsed else rewritten
        if self._writes_chunks:
            body = (encode_chunk(body) if body else b"") + (LAST_CHUNK if self._parsed else b"")
        self._write(body)

    def _write(self, data: bytes) -> None:
        self._progress_s = time.monotonic()
        if self._head:
            data, self._head = self._head + data, b""
        if self._caller.is_closing():
            self.finish(Outcome.CALLER_LEFT)
            return
        self._caller.write(data)
        if self._parsed:
            self.finish(Outcome.COMPLETE)

    def _count_unsent(self) -> int:
        transports = (self._caller, self._upstream.transport)
        return sum(t.get_write_buffer_size() for t in transports if not t.is_closing())

    def check_progress(self, now_s: float) -> None:
        if self._timeout_s is None or self._finished:
            return
        unsent_bytes = self._count_unsent()
        if unsent_bytes < self._unsent_bytes:
            self._progress_s = now_s
        self._unsent_bytes = unsent_bytes
        if now_s - self._progress_s > self._timeout_s:
            blocked = self._request.connection.blocked
            self.finish(Outcome.CALLER_STALLED if blocked else Outcome.TIMED_OUT)
