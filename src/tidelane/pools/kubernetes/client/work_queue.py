"""Keys to reconcile: each once however often it is added, and never by two workers at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from tidelane.model.errors import TidelaneError

log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)

FIRST_RETRY_S, LAST_RETRY_S = 0.1, 5.0


class WorkQueue(Generic[K]):
    def __init__(self, reconcile: Callable[[K], Awaitable[None]], workers: int) -> None:
        self._reconcile, self._workers = reconcile, workers
        self._queue: asyncio.Queue[K] = asyncio.Queue()
        self._dirty: set[K] = set()
        self._processing: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._retry_s: dict[K, float] = {}

    def add(self, key: K) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._processing:
                self._queue.put_nowait(key)

    def add_after(self, key: K, delay_s: float) -> None:
        if timer := self._timers.get(key):
            timer.cancel()
        self._timers[key] = asyncio.get_running_loop().call_later(delay_s, self.add, key)

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(self._workers)))

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._dirty.remove(key)
            self._processing.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                await self._reconcile(key)
                self._retry_s.pop(key, None)
            except Exception as error:
                self._failed(key, error)
            self._processing.remove(key)
            if key in self._dirty:
                self._queue.put_nowait(key)
            await asyncio.sleep(0)  # A key that needs no call must not hold up the server.

    def _failed(self, key: K, error: Exception) -> None:
        if key not in self._retry_s:
            foreseen = isinstance(error, TidelaneError)
            log.warning("%s: %s; trying again", key, error, exc_info=None if foreseen else error)
        self._retry_s[key] = min(self._retry_s.get(key, FIRST_RETRY_S) * 2, LAST_RETRY_S)
        self.add_after(key, self._retry_s[key])
