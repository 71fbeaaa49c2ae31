"""A replica as its node sees it: healthy or not, and with how many requests in hand."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import aiohttp

from tidelane.agent.offload.servers import SERVERS
from tidelane.model.protocol import Launch
from tidelane.model.units import SECOND

FIRST_PROBE_S = 0.02
MAX_STARTING_PROBE_S = 0.25
PROBE_EVERY_S = 2.0
PROBE_TIMEOUT_S = 10.0
MISSES_TO_FAIL = 3
MAX_PROBE_BYTES = 64 << 10
SETTLED_S = 1.0
"""By this age, a request has reached the replica."""


class Replica:
    def __init__(self, launch: Launch, host: str, port: int, asleep: bool) -> None:
        assert launch.serving
        self._serving, self._host, self._port = launch.serving, host, port
        self.url = f"http://{host}:{port}"
        self.ready = False
        self.accepting = not asleep
        self._routes, self._asleep = SERVERS.get(launch.spec.offload), asleep
        self._probing = asyncio.Lock()
        self._in_hand: dict[object, float] = {}
        """When each request came, the oldest first."""
        self._progressed = False
        self._multitasks = False
        """It has answered a probe while it worked on a request, so work is no excuse."""
        self._idle = asyncio.Event()
        self._idle.set()
        self._busy_since_ns = self._earlier_busy_ns = 0

    @property
    def busy_ns(self) -> int:
        open_ns = time.monotonic_ns() - self._busy_since_ns if self._in_hand else 0
        return self._earlier_busy_ns + open_ns

    @property
    def asleep(self) -> bool:
        return self._asleep

    @property
    def answers_asleep(self) -> bool:
        """Whether its process goes on running while its GPU state is away."""
        return self._routes is not None

    def hides(self, target: str) -> bool:
        """Whether callers are kept from a path, because it controls the replica."""
        return self._routes is not None and not self._routes.is_public(target)

    @contextmanager
    def handling(self) -> Iterator[None]:
        if not self._in_hand:
            self._busy_since_ns = time.monotonic_ns()
            self._idle.clear()
        self._in_hand[request := object()] = time.monotonic()
        try:
            yield
        finally:
            if len(self._in_hand) == 1:
                self._earlier_busy_ns = self.busy_ns
                self._idle.set()
            del self._in_hand[request]

    def progressed(self) -> None:
        """It has sent a piece of an answer."""
        self._progressed = True

    async def drain(self) -> None:
        self.accepting = False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), self._serving.drain_ns / SECOND)

    async def quiesce(self) -> bool:
        """Let nothing reach it, probes included. Returns whether its requests ended in time."""
        await self.drain()
        async with self._probing:
            self._asleep = True
        return not self._in_hand

    def reopen(self) -> None:
        self._asleep, self.accepting = False, True

    async def watch(self, session: aiohttp.ClientSession, became_ready: Callable[[], None]) -> None:
        """Returns when a replica that was ready has failed. Probes go past the reflex."""
        pause_s = FIRST_PROBE_S
        while not await self._probe(session):
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.2, MAX_STARTING_PROBE_S)
        self.ready = True
        became_ready()
        misses, quiet_since_s = 0, None
        while misses < MISSES_TO_FAIL:
            await asyncio.sleep(PROBE_EVERY_S)
            probed_s = time.monotonic()
            verdict = await self._probe(session)
            progressed, self._progressed = self._progressed, False
            # Only a health path can show it: the kernel accepts connections for any server.
            if verdict and self._serving.health and self.accepting and not progressed:
                self._multitasks |= self._has_request_from_before(probed_s - SETTLED_S)
            if verdict or not self.accepting or (verdict is None and progressed):
                misses, quiet_since_s = 0, None
                continue
            quiet_since_s = quiet_since_s or probed_s
            if verdict is False or not self._may_be_busy_since(quiet_since_s):
                misses += 1

    def _may_be_busy_since(self, quiet_since_s: float) -> bool:
        """A server that takes one request at a time cannot answer a probe while it works.

        Only the request that it went quiet over excuses it. If later ones did, callers that keep
        trying would keep a hung replica alive.
        """
        return not self._multitasks and self._has_request_from_before(quiet_since_s + SETTLED_S)

    def _has_request_from_before(self, time_s: float) -> bool:
        return next(iter(self._in_hand.values()), time_s) < time_s

    async def _probe(self, session: aiohttp.ClientSession) -> bool | None:
        """None if it gave no answer in time."""
        try:
            async with self._probing, asyncio.timeout(PROBE_TIMEOUT_S):
                if self._asleep:
                    return True
                if self._serving.health is None:
                    (await asyncio.open_connection(self._host, self._port))[1].close()
                    return True
                async with session.get(self.url + self._serving.health) as answer:
                    # A short body is read, so that the server sees no broken connection.
                    with suppress(asyncio.IncompleteReadError):
                        await answer.content.readexactly(MAX_PROBE_BYTES)
                    return answer.ok
        except TimeoutError:
            return None
        except (OSError, aiohttp.ClientError):
            return False
