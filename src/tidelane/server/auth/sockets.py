"""A WebSocket shows its token only once, and must not outlive it."""

import asyncio
from contextlib import suppress
from weakref import WeakKeyDictionary

from fastapi import WebSocket, WebSocketDisconnect
from starlette.status import WS_1008_POLICY_VIOLATION

from tidelane.store.tokens import Tokens

CHECK_EVERY_S = 10.0


class OpenSockets:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._token_by_socket: WeakKeyDictionary[WebSocket, str] = WeakKeyDictionary()

    def add(self, socket: WebSocket, token: str) -> None:
        self._token_by_socket[socket] = token

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            await self.close_lapsed()

    async def close_lapsed(self) -> None:
        for socket, token in list(self._token_by_socket.items()):
            if self._tokens.identify(token) is None:
                self._token_by_socket.pop(socket, None)
                with suppress(RuntimeError, WebSocketDisconnect):
                    await socket.close(WS_1008_POLICY_VIOLATION, "the token is no longer valid.")
