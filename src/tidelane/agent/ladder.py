"""Taking running work down the ladder and up again: run, pause, offload."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp

from tidelane.agent.control import Control
from tidelane.agent.freezer import Freezer
from tidelane.agent.offload import Failed, Mover
from tidelane.agent.offload.attached import Attached
from tidelane.agent.offload.driver import Driver, EmulatedDriver
from tidelane.agent.offload.servers import SERVERS, Follower, Sleeper
from tidelane.agent.plugin.host import Plugin
from tidelane.agent.reflex import Reflex
from tidelane.agent.replica import Replica
from tidelane.agent.runtime import Running
from tidelane.model.hardware import Hardware
from tidelane.model.protocol import Assignment
from tidelane.model.states import Goal

GANG_PAUSE_S = 30.0
"""How long a gang may take to agree on a step before it is stopped where it stands."""
_HOLDER = "order"


class Ladder:
    def __init__(
        self,
        assignment: Assignment,
        running: Running,
        replica: Replica | None,
        control: Control,
        plugin: Plugin,
        reflex: Reflex,
        session: aiohttp.ClientSession,
        hardware: Hardware,
    ) -> None:
        self._id, self._launch = assignment.allocation, assignment.launch
        self._replica, self._control, self._reflex = replica, control, reflex
        self._freezer, self._attached = Freezer(running), Attached(control)
        self._prepared = False
        self.mover: Mover = self._attached
        match self._launch.spec.offload:
            case "driver" if hardware.emulated:
                self.mover = EmulatedDriver(self._freezer, self._launch, hardware)
            case "driver":
                self.mover = Driver(running, self._launch, hardware)
            case "vllm" | "sglang" if replica:
                routes = SERVERS[self._launch.spec.offload](session, replica.url)
                self.mover = Sleeper(routes, plugin, running.pids, self._launch)
            case "vllm" | "sglang":
                self.mover = Follower(plugin, self._launch)

    async def run(self, may_restore: Callable[[], Awaitable[None]] | None) -> None:
        """`may_restore` is given if it is offloaded, and returns when its memory can be had."""
        self._freezer.release(_HOLDER)
        if may_restore:
            await may_restore()
            await self.mover.back()
        self._control.order(Goal.RUN)
        if self._launch.yields:
            self._reflex.register(self._id, self._launch.devices, self._freezer, self._control)
        if not self._prepared:
            self._prepared = True
            await self.mover.prepare()
        if self._replica:
            self._replica.reopen()

    async def pause(self) -> None:
        if self._control.in_gang:
            # A rank that is stopped inside a collective runs into its time-out.
            self._set_free()
            with suppress(TimeoutError, Failed):
                return await asyncio.wait_for(self._attached.reach(Goal.PAUSE), GANG_PAUSE_S)
        self._freezer.apply(_HOLDER)
        return await self._freezer.stopped()

    async def offload(self, barrier: Callable[[], Awaitable[None]]) -> None:
        if self._replica and not await self._replica.quiesce():
            raise Failed("its requests did not end in time")
        await barrier()
        self._set_free()
        await self.mover.out()

    def _set_free(self) -> None:
        """A stopped process reaches no step boundary, and the driver waits on it for ever."""
        self._reflex.exempt(self._id)
        self._freezer.release(_HOLDER)
