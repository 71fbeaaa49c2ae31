"""Model servers that sleep and wake through routes of their own."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import aiohttp
import psutil

from tidelane.agent.offload import Failed, Mover, Outlook
from tidelane.agent.offload.routes import Routes
from tidelane.agent.offload.sglang import Sglang
from tidelane.agent.offload.vllm import Vllm
from tidelane.agent.plugin.host import Plugin
from tidelane.model.protocol import Launch
from tidelane.model.servers import lacking
from tidelane.model.units import GIB, SECOND

if TYPE_CHECKING:
    from tidelane.agent.replica import Replica

SERVERS: dict[str, type[Routes]] = {"vllm": Vllm, "sglang": Sglang}
PIN_MIB_PER_S = 2 * GIB
"""Both pin host memory as they fall asleep, which takes far longer than the copy."""


def mover_for(launch: Launch, replica: "Replica", session: aiohttp.ClientSession) -> Mover:
    routes = SERVERS[launch.spec["offload"]](session, replica.url)
    return Sleeper(routes, replica.plugin, replica.pids, launch)


class Sleeper:
    def __init__(
        self, routes: Routes, plugin: Plugin, pids: Callable[[], list[int]], launch: Launch
    ) -> None:
        self._routes, self._plugin, self._pids, self._launch = routes, plugin, pids, launch
        self._outlook: Outlook | None = None
        self._never_slept_mib: int | None = None

    def outlook(self) -> Outlook:
        """The time of a sleep is given as the boundary, since it is no measure of the link."""
        return self._outlook or Outlook(obstacle=lacking(self._plugin.report().missing_flags or ()))

    async def prepare(self) -> None:
        try:
            missing_flags, weights_mib = await self._routes.readiness(self._plugin.report())
        except Failed as failure:
            self._outlook = Outlook(obstacle=str(failure))
            return
        weights_mib = max(min(weights_mib, self._launch.gpu_memory_mib), 0)
        self._outlook = Outlook(
            can_offload=not missing_flags,
            state_mib=weights_mib * len(self._launch.devices),
            boundary_ns=weights_mib * SECOND // PIN_MIB_PER_S,
            obstacle=lacking(missing_flags),
        )

    async def out(self) -> None:
        if obstacle := self.outlook().obstacle:
            raise Failed(obstacle)
        if self._never_slept_mib is None:
            self._never_slept_mib = self._resident_mib()
        began_ns = time.monotonic_ns()
        await self._routes.sleep()
        outlook = self.outlook()._replace(boundary_ns=time.monotonic_ns() - began_ns)
        # PyTorch's pinned allocator rounds up, so the copy can be larger than the weights.
        state_mib = outlook.state_mib and max(outlook.state_mib, self._grown_mib())
        self._outlook = outlook._replace(state_mib=state_mib)

    async def back(self) -> None:
        await self._routes.wake()
        if self._outlook:
            kept_mib = min(self._grown_mib(), self._outlook.state_mib)
            self._outlook = self._outlook._replace(pinned_mib=kept_mib)

    def _grown_mib(self) -> int:
        if self._never_slept_mib is None:
            return 0
        return max(self._resident_mib() - self._never_slept_mib, 0)

    def _resident_mib(self) -> int:
        resident = 0
        for pid in self._pids():
            with suppress(psutil.Error):
                resident += psutil.Process(pid).memory_info().rss
        return resident >> 20
