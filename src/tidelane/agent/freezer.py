"""Keeping a job stopped for as long as anyone wants it so."""

import asyncio
import os
import time

from tidelane.agent.process_tree import is_still
from tidelane.agent.runtime import Running

_SPIN_S = 0.002
_POLL_S = 0.001
_GIVE_UP_S = 0.1


class Freezer:
    def __init__(self, running: Running) -> None:
        self._running = running
        self.holders: set[str] = set()
        self._moving: list[int] = []
        self._since_s = 0.0

    def apply(self, holder: str) -> None:
        if not self.holders:
            self._moving, self._since_s = self._running.freeze(), time.monotonic()
        self.holders.add(holder)

    def release(self, holder: str) -> None:
        if self.holders == {holder}:
            self._moving = []
            self._running.thaw()
        self.holders.discard(holder)

    async def stopped(self) -> None:
        """Returns when every process is seen stopped, or one has taken too long about it."""
        while self._moving:
            self._moving = [pid for pid in self._moving if not is_still(pid)]
            waited_s = time.monotonic() - self._since_s
            if waited_s > _GIVE_UP_S:
                self._moving = []
            elif self._moving and waited_s < _SPIN_S:
                os.sched_yield()  # A stop takes microseconds, and the loop's shortest sleep 1 ms.
            elif self._moving:
                await asyncio.sleep(_POLL_S)
