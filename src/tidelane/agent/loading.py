"""Attending a model server while it loads: its turn to profile its GPUs, and its grant."""

import asyncio
from collections.abc import Callable

from tidelane.agent.plugin.host import Plugin
from tidelane.agent.profiling import Profiling
from tidelane.host.daemon import race
from tidelane.model.protocol import Launch

PLUGIN_POLL_S = 0.1


class Loading:
    def __init__(
        self, launch: Launch, plugin: Plugin, profiling: Profiling, abandon: Callable[[str], None]
    ) -> None:
        self._launch, self._plugin = launch, plugin
        self._profiling, self._abandon = profiling, abandon
        self.ready = asyncio.Event()

    async def attend_start(self) -> None:
        if self._launch.devices:
            await race(self._let_profile(), self._await_ready())
            await self._give_grant()  # For a program that starts its server once it is ready.
        await asyncio.Event().wait()

    async def attend_follower_start(self) -> None:
        """It takes no turn to load, or two replicas could each hold a node of the other."""
        await self._await_plugin()
        await self._give_grant()
        await asyncio.Event().wait()

    async def _await_plugin(self) -> None:
        while self._plugin.report().missing_flags is None:
            await asyncio.sleep(PLUGIN_POLL_S)

    async def _let_profile(self) -> None:
        await self._await_plugin()
        async with self._profiling.alone(self._launch):
            await self._give_grant()
            await asyncio.Event().wait()

    async def _give_grant(self) -> None:
        if self._plugin.awaits_grant:
            grant = await self._profiling.measured_grant(self._launch)
            try:
                self._plugin.give(grant)
            except OSError as error:
                self._abandon(f"its node cannot write its grant: {error.strerror}")

    async def _await_ready(self) -> None:
        await self.ready.wait()
