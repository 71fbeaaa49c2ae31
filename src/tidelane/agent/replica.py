"""A replica as its node sees it: healthy or not, and with how many requests in hand."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import aiohttp

from tidelane.agent.offload.servers import SERVERS
from tidelane.agent.runtime import Running
from tidelane.model.protocol import Launch
from tidelane.model.units import SECOND

FIRST_PROBE_S = 0.02
MAX_STARTING_PROBE_S = 0.25
PROBE_EVERY_S = 2.0
PROBE_TIMEOUT_S = 10.0
MISSES_TO_FAIL = 3


class Replica:
    def __init__(self, launch: Launch, running: Running, port: int, asleep: bool) -> None:
        assert launch.serving
        self._serving, self._host, self._port = launch.serving, running.host, port
        self.url = f"http://{running.host}:{port}"
        self.ready = False
        self.accepting = not asleep
        self._routes, self._asleep = SERVERS.get(launch.spec.offload), asleep
        self._probing = asyncio.Lock()
        self._in_hand = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._busy_since_ns = self._earlier_busy_ns = 0

    @property
    def busy_ns(self) -> int:
        open_ns = time.monotonic_ns() - self._busy_since_ns if self._in_hand else 0
        return self._earlier_busy_ns + open_ns

    def hides(self, target: str) -> bool:
        """Whether callers are kept from a path, because it controls the replica."""
        return self._routes is not None and not self._routes.is_public(target)

    @contextmanager
    def handling(self) -> Iterator[None]:
        if not self._in_hand:
            self._busy_since_ns = time.monotonic_ns()
            self._idle.clear()
        self._in_hand += 1
        try:
            yield
        finally:
            if self._in_hand == 1:
                self._earlier_busy_ns = self.busy_ns
                self._idle.set()
            self._in_hand -= 1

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
        misses = 0
        while misses < MISSES_TO_FAIL:
            await asyncio.sleep(PROBE_EVERY_S)
            verdict = await self._probe(session)
            # A server that takes one request at a time cannot answer a probe while it works.
            excused = not self.accepting or (verdict is None and self._in_hand)
            misses = 0 if verdict or excused else misses + 1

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
                    await answer.read()
                    return answer.ok
        except TimeoutError:
            return None
        except (OSError, aiohttp.ClientError):
            return False
