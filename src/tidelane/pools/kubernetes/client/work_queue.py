"""A queue of keys to attend to: each once however often it is added, and never twice at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from tidelane.model.errors import TidelaneError

log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)

FIRST_RETRY_S, LAST_RETRY_S = 0.1, 5.0


class WorkQueue(Generic[K]):
    def __init__(self, attend: Callable[[K], Awaitable[None]], at_once: int) -> None:
        self._attend, self._at_once = attend, at_once
        self._queue: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._busy: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._retry_s: dict[K, float] = {}

    def add(self, key: K) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._queue.put_nowait(key)

    def add_after(self, key: K, delay_s: float) -> None:
        if timer := self._timers.get(key):
            timer.cancel()
        self._timers[key] = asyncio.get_running_loop().call_later(delay_s, self.add, key)

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(self._at_once)))

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._wanted.remove(key)
            self._busy.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                await self._attend(key)
                self._retry_s.pop(key, None)
            except Exception as error:
                self._failed(key, error)
            self._busy.remove(key)
            if key in self._wanted:
                self._queue.put_nowait(key)
            await asyncio.sleep(0)  # A turn that needs no call must not hold up the server.

    def _failed(self, key: K, error: Exception) -> None:
        if key not in self._retry_s:
            foreseen = isinstance(error, TidelaneError)
            log.warning("%s: %s; trying again", key, error, exc_info=None if foreseen else error)
        self._retry_s[key] = min(self._retry_s.get(key, FIRST_RETRY_S) * 2, LAST_RETRY_S)
        self.add_after(key, self._retry_s[key])
