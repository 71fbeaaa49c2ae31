"""Keeping a GPU's memory still while a model server measures it.

vLLM and SGLang size their cache from what is free before and after they load. A neighbour that
grows in between is charged to them, and one that shrinks makes vLLM fail.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from tidelane.agent.devices import Devices
from tidelane.agent.plugin.guest import Grant
from tidelane.agent.reflex import Reflex
from tidelane.model.protocol import Launch


class Profiling:
    def __init__(self, devices: Devices, reflex: Reflex) -> None:
        self._devices, self._reflex = devices, reflex
        self._turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.hardware = devices.hardware()
        """The node as it is scheduled, with declared devices."""

    @asynccontextmanager
    async def alone(self, launch: Launch) -> AsyncIterator[None]:
        """Inside, no other server loads on its GPUs, and the jobs that yield there are paused."""
        async with AsyncExitStack() as held:
            for index in sorted(launch.devices):
                await held.enter_async_context(self._turns[index])
            await held.enter_async_context(self._reflex.clearing(launch.devices))
            yield

    def grant(self, launch: Launch) -> Grant:
        """As if its cards were empty."""
        cards = [d.memory_mib for i, d in enumerate(self.hardware.devices) if i in launch.devices]
        card_mib = max([*cards, launch.gpu_memory_mib, 1])
        return Grant(launch.gpu_memory_mib, card_mib, card_mib, len(launch.devices))

    async def measured_grant(self, launch: Launch) -> Grant:
        grant = self.grant(launch)
        readings = [await asyncio.to_thread(self._devices.memory, i) for i in launch.devices]
        free_mib = min((each.free_mib for each in readings if each), default=grant.free_mib)
        return grant._replace(free_mib=free_mib)
