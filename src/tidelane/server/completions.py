"""Waiting for workloads and arrays to end."""

import asyncio
from collections import defaultdict

from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.records import Submitted


class Completions:
    def __init__(self) -> None:
        self._awaited: dict[str, asyncio.Event] = defaultdict(asyncio.Event)

    async def wait(self, workload: str) -> None:
        """The caller has seen that it has not ended yet."""
        await self._awaited[workload].wait()

    def committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes if self._awaited else ():
            after = change.after
            if isinstance(after, Submitted) and after.finished_ns and after.id in self._awaited:
                self._awaited.pop(after.id).set()
