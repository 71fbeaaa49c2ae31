"""The WebSocket that an agent or a gateway keeps to the leader, through any outage."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from tidelane.client import known_servers
from tidelane.client.membership import Membership, WrongCluster
from tidelane.host.daemon import race
from tidelane.host.home import Access, daemon_access
from tidelane.host.listening import trusting
from tidelane.model.errors import TidelaneError, Unavailable
from tidelane.model.protocol import (
    CLUSTER_HEADER,
    Elsewhere,
    Message,
    Ping,
    Pong,
    Rejected,
    Welcome,
    decode_known,
)

log = logging.getLogger(__name__)

RETRY_S = 0.25
PING_S = 2.0
GIVE_UP_AFTER_PINGS = 10
MAX_SERVERS = 16


def uptime_ns() -> int:
    """A clock that all processes of a machine share, and that runs on while it sleeps."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


class ServerLink:
    def __init__(
        self,
        socket: aiohttp.ClientWebSocketResponse,
        incoming: Any,
        servers: "_Servers",
        membership: Membership,
    ) -> None:
        self._socket, self._servers, self._membership = socket, servers, membership
        self._decoder = msgspec.msgpack.Decoder(incoming | Pong | Elsewhere | Welcome)
        self._cluster = ""
        """The server's. One of an earlier release does not say."""
        self._unanswered = 0
        self.heard_ns = uptime_ns()
        """By `uptime_ns`, a time after which the server is known to have heard from this end."""
        self.on_heard: Callable[[], None] = lambda: None
        self.led = False
        """Whether the other end has shown itself to be the leader."""

    async def send(self, message: Message) -> None:
        await self._socket.send_bytes(msgspec.msgpack.encode(message))

    async def __aiter__(self) -> AsyncIterator[Message]:
        async for frame in self._socket:
            if frame.type is not aiohttp.WSMsgType.BINARY:
                return
            match message := decode_known(self._decoder, frame.data):
                case Welcome():
                    self._cluster = message.cluster
                    if self._membership.fingerprint not in ("", self._cluster):
                        raise self._membership.refusal(self._cluster)
                case Rejected(wrong_cluster=True):
                    raise self._membership.refusal(self._cluster)
                case Rejected():
                    raise TidelaneError(message.reason)
                case Elsewhere():
                    self._servers.prefer(message.url)
                    raise Unavailable("it is a standby")
                case Pong():
                    self._unanswered, self.heard_ns = 0, message.sent_ns
                    self._servers.learn(message.servers[:MAX_SERVERS])
                    self.on_heard()
                case Message():
                    if self._cluster and not self.led:
                        self._membership.join(self._cluster)
                    self.led = True
                    yield message

    async def watch(self) -> None:
        """A server that is merely slow keeps its links, or a thousand agents would slow it more."""
        while self._unanswered < GIVE_UP_AFTER_PINGS:
            self._unanswered += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self.send(Ping(uptime_ns())), PING_S)
            await asyncio.sleep(PING_S)
            if self._unanswered and await self._servers.another_leads():
                break
        raise Unavailable("it has stopped answering")


class _Servers:
    """Those that the user named, and those that a leader has told of."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._learned: tuple[str, ...] | None = None
        self._current = self._preferred = ""

    def prefer(self, url: str) -> None:
        self._preferred = url

    def learn(self, servers: tuple[str, ...]) -> None:
        if servers != self._learned:
            self._learned = servers
            known_servers.remember(daemon_access(), servers)

    async def connect(self, path: str, cluster: str) -> aiohttp.ClientWebSocketResponse:
        access = daemon_access()
        urls = self._urls(access)
        after = urls.index(self._current) + 1 if self._current in urls else 0
        self._current = self._preferred if self._preferred in urls else urls[after % len(urls)]
        self._preferred = ""
        async with asyncio.timeout(PING_S if len(urls) > 1 else PING_S * GIVE_UP_AFTER_PINGS):
            return await self._session.ws_connect(
                self._current + path,
                headers={"Authorization": f"Bearer {access.token}", CLUSTER_HEADER: cluster},
                ssl=_tls(access),
                max_msg_size=0,
                timeout=aiohttp.ClientWSTimeout(ws_close=RETRY_S),
            )

    async def another_leads(self) -> bool:
        access = daemon_access()
        for url in self._urls(access):
            if url != self._current:
                with suppress(aiohttp.ClientError, OSError):
                    async with asyncio.timeout(PING_S / 2):
                        async with self._session.get(f"{url}/readyz", ssl=_tls(access)) as answer:
                            if answer.status == 200:
                                self.prefer(url)
                                return True
        return False

    def _urls(self, access: Access) -> list[str]:
        if self._learned is None:
            self._learned = known_servers.recall(access)
        # A token that was given for TLS is never sent in the clear.
        scheme = access.url.partition(":")[0]
        told = (url for url in (*self._learned, self._preferred) if url.startswith(f"{scheme}:"))
        return list(dict.fromkeys((access.url, *access.others, *told)))


def _tls(access: Access) -> Any:
    return trusting(access.ca_file) if access.url.startswith("https") else True


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"{error.host}:{error.port} is not trusted: {error.certificate_error}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot reach {error.host}:{error.port}: {error.strerror or 'it hung up'}"
    return str(error) or "no answer"


async def stay_linked(
    path: str,
    incoming: Any,
    talk: Callable[[ServerLink], Coroutine[Any, Any, None]],
    membership: Membership | None = None,
) -> None:
    """Call `talk` on each new connection. Only a refusal by the server ends this."""
    membership = membership or Membership()
    complained = refused = False
    async with aiohttp.ClientSession() as session:
        servers = _Servers(session)
        while True:
            link = None
            try:
                async with await servers.connect(path, membership.fingerprint) as socket:
                    link = ServerLink(socket, incoming, servers, membership)
                    await race(talk(link), link.watch())
            except WrongCluster as error:
                if not membership.waits:
                    raise
                if not refused:
                    log.error("%s", error)
                refused = True
            except (aiohttp.ClientError, OSError, Unavailable) as error:
                if not complained or (link and link.led):
                    log.warning("waiting for the server: %s", _cause(error))
                complained = True
            else:
                complained = complained and not link.led
            refused = refused and not (link and link.led)
            await asyncio.sleep(RETRY_S)
