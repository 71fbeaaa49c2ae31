"""A WebSocket or a streamed answer shows its token only once, and must not outlive it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from fastapi import WebSocket, WebSocketDisconnect
from fastapi.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidelane.model.errors import Forbidden, Unauthenticated, Unavailable
from tidelane.model.identity import Identity

CHECK_EVERY_S = 2.0
_LAPSED = "the token is no longer valid."
_DEADLINE = "tidelane.deadline"


class _Stream(NamedTuple):
    connection: HTTPConnection
    token: str
    caller: Identity


class OpenStreams:
    def __init__(self, authenticate: Callable[[str], Awaitable[Identity]]) -> None:
        self._authenticate = authenticate
        self._by_deadline: dict[asyncio.Timeout, _Stream] = {}

    def add(self, connection: HTTPConnection, token: str, caller: Identity) -> None:
        if deadline := connection.scope.get(_DEADLINE):
            self._by_deadline[deadline] = _Stream(connection, token, caller)

    def remove(self, deadline: asyncio.Timeout) -> None:
        self._by_deadline.pop(deadline, None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            await self.close_lapsed()

    async def close_lapsed(self) -> None:
        for deadline, stream in list(self._by_deadline.items()):
            if await self._has_lapsed(stream) and deadline in self._by_deadline:
                del self._by_deadline[deadline]
                if isinstance(stream.connection, WebSocket):
                    with suppress(RuntimeError, WebSocketDisconnect):
                        await stream.connection.close(WS_1008_POLICY_VIOLATION, _LAPSED)
                else:
                    with suppress(RuntimeError):  # It has just ended.
                        deadline.reschedule(0)

    async def _has_lapsed(self, stream: _Stream) -> bool:
        """Single sign-on can also give the same token another role."""
        try:
            return await self._authenticate(stream.token) != stream.caller
        except (Unauthenticated, Forbidden, Unavailable):
            return True


def interruptible_reads(app: ASGIApp) -> ASGIApp:
    """Lets `OpenStreams` cut a read short. A request that changes something runs to its end."""

    async def interruptible(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method", "GET") != "GET":
            return await app(scope, receive, send)
        answering = False

        async def noting(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        scope[_DEADLINE] = deadline = asyncio.timeout(None)
        try:
            async with deadline:
                await app(scope, receive, noting)
        except TimeoutError:
            if not deadline.expired():
                raise
            # An answer that has begun is left unfinished, so that it cannot pass as whole.
            if not answering:
                refusal = JSONResponse({"error": _LAPSED}, 401, {"WWW-Authenticate": "Bearer"})
                await refusal(scope, receive, send)
        finally:
            scope["app"].state.context.streams.remove(deadline)

    return interruptible
