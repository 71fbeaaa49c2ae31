"""The WebSocket that an agent or a gateway keeps to the server, through any outage."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
import msgspec

from tidelane.host.home import find_access
from tidelane.host.listening import trusting
from tidelane.model.errors import TidelaneError, Unavailable
from tidelane.model.protocol import Message, Rejected

log = logging.getLogger(__name__)

RETRY_S = 0.25
PING_S = 10.0


class Link:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, incoming: Any) -> None:
        self._socket = socket
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(incoming)

    async def send(self, message: Message) -> None:
        await self._socket.send_bytes(msgspec.msgpack.encode(message))

    async def __aiter__(self) -> AsyncIterator[Message]:
        async for frame in self._socket:
            if frame.type is not aiohttp.WSMsgType.BINARY:
                return
            message = self._decoder.decode(frame.data)
            if isinstance(message, Rejected):
                raise TidelaneError(message.reason)
            yield message


async def stay_linked(path: str, incoming: Any, talk: Callable[[Link], Awaitable[None]]) -> None:
    """Call `talk` on each new connection. Only a refusal by the server ends this."""
    complained = False
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session:
        while True:
            try:
                access = find_access()
                async with session.ws_connect(
                    access.url + path,
                    headers={"Authorization": f"Bearer {access.token}"},
                    ssl=trusting(access.ca_file) if access.url.startswith("https") else True,
                    heartbeat=PING_S,
                    max_msg_size=0,
                ) as socket:
                    complained = False
                    await talk(Link(socket, incoming))
            except (aiohttp.ClientError, OSError, Unavailable) as error:
                if not complained:
                    log.warning("waiting for the server: %s", error or "no answer")
                complained = True
            await asyncio.sleep(RETRY_S)
