"""Model servers that sleep and wake through routes of their own."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from tidelane.agent.offload import Failed, Outlook
from tidelane.agent.offload.routes import Routes
from tidelane.agent.offload.sglang import Sglang
from tidelane.agent.offload.vllm import Vllm
from tidelane.agent.plugin.host import Plugin
from tidelane.model.protocol import Launch
from tidelane.model.servers import lacking
from tidelane.model.units import GIB, SECOND

SERVERS: dict[str, type[Routes]] = {"vllm": Vllm, "sglang": Sglang}
PIN_MIB_PER_S = 2 * GIB
"""Both pin host memory as they fall asleep, which takes far longer than the copy."""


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
        self._outlook = _first_sleep(self._launch, missing_flags, weights_mib)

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


class Follower:
    """The ranks on another node of a replica, which sleep and wake by the leader's routes."""

    def __init__(self, plugin: Plugin, launch: Launch) -> None:
        self._plugin, self._launch, self._has_slept = plugin, launch, False

    def outlook(self) -> Outlook:
        """It cannot see when the copy ends, so the host memory of a sleep is taken to be kept."""
        report = self._plugin.report()
        outlook = _first_sleep(self._launch, report.missing_flags or [], report.weights_mib)
        return outlook._replace(pinned_mib=outlook.state_mib if self._has_slept else 0)

    async def prepare(self) -> None:
        pass

    async def out(self) -> None:
        pass

    async def back(self) -> None:
        self._has_slept = True


def _first_sleep(launch: Launch, missing_flags: list[str], weights_mib: int) -> Outlook:
    weights_mib = max(min(weights_mib, launch.gpu_memory_mib), 0)
    return Outlook(
        can_offload=not missing_flags,
        state_mib=weights_mib * len(launch.devices),
        boundary_ns=weights_mib * SECOND // PIN_MIB_PER_S,
        obstacle=lacking(missing_flags),
    )
