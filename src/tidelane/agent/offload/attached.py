"""Offload from the inside, by processes that have attached `tidelane.torch`."""

import asyncio
from contextlib import suppress

from tidelane.agent.control import Control
from tidelane.agent.offload import Failed, Outlook
from tidelane.model.states import Goal

DISCOVERY_S = 10.0


class Attached:
    def __init__(self, control: Control) -> None:
        self._control = control

    def outlook(self) -> Outlook:
        members = self._control.members
        return Outlook(
            can_offload=self._control.complete and not any(m.obstacle for m in members),
            state_mib=sum(member.state_mib for member in members),
            boundary_ns=max((member.boundary_ns for member in members), default=0),
            copy_ns=max((member.copy_ns for member in members), default=0),
            pinned_mib=sum(member.pinned_mib for member in members),
            obstacle=next((member.obstacle for member in members if member.obstacle), ""),
        )

    async def prepare(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DISCOVERY_S):
                await self._control.until(lambda: self._control.answered)

    async def out(self) -> None:
        await self.reach(Goal.OFFLOAD)

    async def back(self) -> None:
        await self.reach(Goal.RUN)

    async def reach(self, goal: Goal) -> None:
        """It has no time-out of its own: the core's deadline ends the wait with an eviction."""
        control = self._control

        def fault() -> str:
            return next((member.fault for member in control.members if member.fault), "")

        def there() -> bool:
            return control.complete and all(member.reached is goal for member in control.members)

        control.order(goal)
        await control.until(lambda: there() or bool(fault()))
        if not there():
            raise Failed(fault())
