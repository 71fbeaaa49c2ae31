"""One connection to the server: orders come down; statuses, loads and logs go up."""

import asyncio
import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from tidelane.agent import lease
from tidelane.agent.output import next_chunk
from tidelane.agent.shim import LOG_FILE
from tidelane.agent.task import Task
from tidelane.agent.tasks import Tasks
from tidelane.client.link import ServerLink
from tidelane.host.daemon import race, woken
from tidelane.model.protocol import (
    HEARTBEAT_S,
    CopiesReport,
    Hello,
    Intercepted,
    LogChunk,
    LogStored,
    LogsWanted,
    Orders,
    Peers,
    Report,
)
from tidelane.model.states import Phase
from tidelane.model.units import SECOND

LOG_EVERY_S = 0.2
CHUNKS_AT_A_TIME = 16
ASK_AGAIN_S = 2.0


class Uplink:
    def __init__(self, link: ServerLink, tasks: Tasks, on_orders: Callable[[Orders], None]) -> None:
        self._link, self._tasks, self._on_orders = link, tasks, on_orders
        self._log_offsets: dict[str, int] = {}
        self._lease_ns = 0
        self._flushing: dict[str, Task] = {}
        """Jobs that ended by themselves, whose exit is told once their log is complete."""
        self._server_confirms_logs = False
        self._asked_s: dict[str, float] = {}
        """When the server was last asked to confirm the log of a task that has ended."""
        self._stored: set[str] = set()

    async def talk(self, hello: Hello) -> None:
        await self._link.send(hello := await self._tasks.sampler.renewed(hello))
        self._tasks.unreported.update(self._tasks.by_id)
        await race(
            self._listen(),
            self._report(),
            self._beat(hello),
            self._ship_logs(),
            self._tell_calls(),
            self._report_copies(),
        )

    async def _listen(self) -> None:
        async for message in self._link:
            if isinstance(message, Orders):
                self._lease_ns, self._link.on_heard = message.lease_ns, self._renew_lease
                self._renew_lease()
                self._server_confirms_logs = message.confirms_logs
                self._on_orders(message)
            elif isinstance(message, LogsWanted) and message.allocation in self._tasks.by_id:
                self._log_offsets[message.allocation] = message.offset
            elif isinstance(message, LogStored) and message.allocation in self._asked_s:
                self._stored.add(message.allocation)
            elif isinstance(message, Peers):
                for id_, urls in message.urls.items():
                    if (task := self._tasks.by_id.get(id_)) and task.interceptor:
                        task.interceptor.peers = urls

    def _renew_lease(self) -> None:
        deadline_s = (self._link.heard_ns + self._lease_ns) / SECOND if self._lease_ns else None
        lease.set_deadline(str(self._tasks.folder.parent), deadline_s)

    async def _report(self) -> None:
        while True:
            changed, self._tasks.unreported = self._tasks.unreported, {}
            statuses = []
            for task in changed.values():
                status = task.status
                if (
                    status.phase is Phase.EXITED
                    and not status.stopped
                    and not await self._ship(task)
                ):
                    self._flushing[task.id] = task
                elif status.phase is not Phase.STARTING or status.obstacle:
                    statuses.append(status)
            if statuses:
                await self._link.send(Report(tuple(statuses)))
            # A stopped job's last lines follow at once, since its node may be about to go.
            for task in changed.values():
                if task.status.stopped:
                    await self._ship(task)
            await woken(self._tasks.news)

    async def _report_copies(self) -> None:
        """One that is lost with the link is made up for, since the next orders disagree."""
        while cache := self._tasks.cache:
            await woken(cache.news)
            statuses, cache.unreported = tuple(cache.unreported.values()), {}
            await self._link.send(CopiesReport(statuses))
        await asyncio.Event().wait()

    async def _beat(self, hello: Hello) -> None:
        while True:
            if (renewed := await self._tasks.sampler.renewed(hello)) != hello:
                await self._link.send(hello := renewed)
            beat, failure = self._tasks.sampler.heartbeat(), self._tasks.health.failure
            await self._link.send(replace(beat, health_failure=failure))
            await asyncio.sleep(HEARTBEAT_S)

    async def _tell_calls(self) -> None:
        while True:
            tasks = self._tasks.by_id.values()
            if calls := tuple(t.interceptor.calls(t.id) for t in tasks if t.interceptor):
                await self._link.send(Intercepted(calls))
            await woken(self._tasks.awaited, HEARTBEAT_S)

    async def _ship_logs(self) -> None:
        while True:
            spent = self._tasks.spent()
            behind = {
                task.id for task in list(self._tasks.by_id.values()) if not await self._ship(task)
            }
            for id_ in self._flushing.keys() - behind:
                await self._link.send(Report((self._flushing.pop(id_).status,)))
            for task in spent:
                if task.id not in behind:
                    await self._forget_once_stored(task)
            await asyncio.sleep(0.005 if behind else LOG_EVERY_S)

    async def _forget_once_stored(self, task: Task) -> None:
        """What has been sent may still be lost, with the link or on the server's full disk."""
        if task.id in self._stored or not self._server_confirms_logs:
            self._stored.discard(task.id)
            self._asked_s.pop(task.id, None)
            self._log_offsets.pop(task.id, None)
            await self._tasks.forget(task)
        elif time.monotonic() - self._asked_s.get(task.id, -ASK_AGAIN_S) >= ASK_AGAIN_S:
            self._asked_s[task.id] = time.monotonic()
            end = self._log_offsets.get(task.id, 0)
            await self._link.send(LogChunk(task.id, end, b"", last=True))

    async def _ship(self, task: Task) -> bool:
        """Send some of what is new in a log. Returns whether that was all of it."""
        path = os.path.join(task.folder, LOG_FILE)
        for _ in range(CHUNKS_AT_A_TIME):
            try:
                chunk = next_chunk(task.id, path, self._log_offsets.get(task.id, 0))
            except OSError:
                return True
            if chunk is None:
                return True
            self._log_offsets[task.id] = chunk.offset + len(chunk.data)
            await self._link.send(chunk)
        return False


async def keep_to_lease(tasks: Tasks) -> None:
    """For work that has no shim, such as pods."""
    while True:
        await asyncio.sleep(lease.LOOK_EVERY_S)
        if lease.has_lapsed(str(tasks.folder.parent)):
            for task in tasks.by_id.values():
                task.abandon()
