"""The server's end of a link to an agent or a gateway."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import WebSocket, WebSocketDisconnect

from tidelane.client.membership import WrongCluster
from tidelane.model.errors import Forbidden, TidelaneError, Unavailable
from tidelane.model.protocol import Message, Ping, Pong, Rejected, decode_known


class Peer:
    def __init__(
        self, socket: WebSocket, incoming: Any, servers: Callable[[], tuple[str, ...]] = tuple
    ) -> None:
        self._socket, self._servers = socket, servers
        self._decoder = msgspec.msgpack.Decoder(incoming | Ping)
        self.stale = asyncio.Event()
        """Set when what it was last told is out of date."""
        self.dismissed = False

    def dismiss(self) -> None:
        """End the link. The other side connects again and repeats all that it knows."""
        self.dismissed = True
        self.stale.set()

    async def send(self, message: Message) -> None:
        await self._socket.send_bytes(msgspec.msgpack.encode(message))

    async def receive(self) -> Message:
        while True:
            try:
                message = decode_known(self._decoder, await self._socket.receive_bytes())
            except (msgspec.DecodeError, KeyError) as error:
                raise Forbidden(f"the server cannot read a message: {error}") from None
            if isinstance(message, Ping):
                await self.send(Pong(message.sent_ns, self._servers()))
            elif message:
                return message

    async def keep_told(self, latest: Callable[[], Message]) -> None:
        """Only the latest state is ever sent, so a slow reader has no queue building up."""
        while not self.dismissed:
            self.stale.clear()
            await self.send(latest())
            await self.stale.wait()

    async def converse(self, talk: Callable[["Peer"], Awaitable[None]]) -> None:
        await self._socket.accept()
        # Starlette raises RuntimeError for a send that follows the other side's close.
        with suppress(WebSocketDisconnect, RuntimeError):
            try:
                await talk(self)
            except Unavailable:
                pass
            except TidelaneError as error:
                await self.send(Rejected(str(error), isinstance(error, WrongCluster)))
            await self._socket.close()
