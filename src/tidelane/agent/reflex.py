"""A request pauses the jobs on its replica's GPUs, and quiet resumes them. No server is asked."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tidelane.agent.control import Control
from tidelane.agent.freezer import Freezer

QUIET_S = 0.02
"""Longer than the gap between back-to-back requests, and shorter than a training step."""
MAX_GANG_FREEZE_S = 1.0
"""A collective that only some of the frozen ranks have launched spins on the GPU, and its time-out
runs. So after this long the ranks are thawed, and told to pause together at their next boundary.
The way there slows the replica too, so ranks that need longer for it stay frozen for as long."""
GANG_PATIENCE_S = 10.0
"""Ranks that are this late at their boundary, as in an evaluation, are frozen again."""
_HOLDER = "reflex"


@dataclass
class Yielder:
    devices: Sequence[int]
    freezer: Freezer
    control: Control | None = None
    pauses: int = 0
    stopping_ns: int = 0
    paused_since_ns: int | None = None
    earlier_paused_ns: int = 0
    resuming: asyncio.TimerHandle | None = None
    thawing: asyncio.TimerHandle | None = None
    exempted: bool = False
    """It is giving way by order, and has to run to do so."""

    @property
    def paused_ns(self) -> int:
        since_ns = self.paused_since_ns
        return self.earlier_paused_ns + (0 if since_ns is None else time.monotonic_ns() - since_ns)

    def pause(self) -> bool:
        """Returns whether it was running."""
        if self.resuming:
            self.resuming.cancel()
            self.resuming = None
        if self.paused_since_ns is not None:
            return False
        self.paused_since_ns = time.monotonic_ns()
        self.pauses += 1
        self.freezer.apply(_HOLDER)
        if self.control and self.control.pauses_together:
            frozen_s = max(MAX_GANG_FREEZE_S, self.control.boundary_s)
            self.thawing = asyncio.get_running_loop().call_later(
                frozen_s, self._pause_at_boundary, self.control
            )
        return True

    def resume(self) -> None:
        self.earlier_paused_ns, self.paused_since_ns, self.resuming = self.paused_ns, None, None
        if self.thawing:
            self.thawing.cancel()
            self.thawing = None
        if self.control:
            self.control.yield_to_replica(False)
        self.freezer.release(_HOLDER)

    def _pause_at_boundary(self, control: Control) -> None:
        control.yield_to_replica(True)
        self.freezer.release(_HOLDER)
        self.thawing = asyncio.get_running_loop().call_later(
            control.boundary_s + GANG_PATIENCE_S, self._freeze_if_late, control
        )

    def _freeze_if_late(self, control: Control) -> None:
        if not control.all_paused:
            self.freezer.apply(_HOLDER)


class Reflex:
    def __init__(self) -> None:
        self.yielders: dict[str, Yielder] = {}
        self._requests: Counter[int] = Counter()

    def register(
        self,
        allocation: str,
        devices: Sequence[int],
        freezer: Freezer,
        control: Control | None = None,
    ) -> None:
        yielder = self.yielders.setdefault(allocation, Yielder(devices, freezer, control))
        yielder.exempted = False
        if self._busy(yielder):
            yielder.pause()

    def exempt(self, allocation: str) -> None:
        if yielder := self.yielders.get(allocation):
            if yielder.resuming:
                yielder.resuming.cancel()
            yielder.resume()
            yielder.exempted = True

    def unregister(self, allocation: str) -> None:
        self.exempt(allocation)
        self.yielders.pop(allocation, None)

    @asynccontextmanager
    async def clearing(self, devices: Sequence[int]) -> AsyncIterator[None]:
        """Inside, every job that yields on these devices is confirmed stopped."""
        began_ns = time.monotonic_ns()
        for device in devices:
            self._requests[device] += 1
        try:
            sharing = self._on(devices)
            newly = [yielder for yielder in sharing if yielder.pause()]
            for yielder in sharing:
                await yielder.freezer.stopped()
            for yielder in newly:
                yielder.stopping_ns += time.monotonic_ns() - began_ns
            yield
        finally:
            for device in devices:
                self._requests[device] -= 1
            for yielder in self._on(devices):
                if not (self._busy(yielder) or yielder.resuming):
                    yielder.resuming = asyncio.get_running_loop().call_later(
                        QUIET_S, yielder.resume
                    )

    def _on(self, devices: Sequence[int]) -> list[Yielder]:
        if not self.yielders:
            return []
        liable = (yielder for yielder in self.yielders.values() if not yielder.exempted)
        return [yielder for yielder in liable if any(d in devices for d in yielder.devices)]

    def _busy(self, yielder: Yielder) -> bool:
        return any(self._requests[device] for device in yielder.devices)
