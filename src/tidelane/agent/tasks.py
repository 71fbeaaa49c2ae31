"""All the tasks of a node, kept equal to the server's latest orders."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec

from tidelane.agent import output, results, scratch
from tidelane.agent.data.cache import Cache
from tidelane.agent.devices import Devices
from tidelane.agent.guard import Guard
from tidelane.agent.health_checks import HealthChecks
from tidelane.agent.profiling import Profiling
from tidelane.agent.reflex import Reflex
from tidelane.agent.runtime import Runtime
from tidelane.agent.sampler import Sampler
from tidelane.agent.shim import LOG_FILE, SHIM_FILE
from tidelane.agent.task import NodeContext, Task
from tidelane.agent.task_orders import RECORD_FILE, TaskRecord
from tidelane.model.protocol import Launch, Orders
from tidelane.model.specs.queue import DEFAULT_MAX_GRACE_NS
from tidelane.model.states import Phase

TRIM_EVERY_S = 2.0


class Tasks:
    def __init__(
        self,
        folder: Path,
        runtime: Runtime,
        session: aiohttp.ClientSession,
        device_env: Callable[[Launch], Mapping[str, str]],
        devices: Devices,
        cache_folder: Path | None = None,
    ) -> None:
        self.folder = folder
        self.reflex = Reflex()
        self.by_id: dict[str, Task] = {}
        self.unreported: dict[str, Task] = {}
        self.news, self.awaited = asyncio.Event(), asyncio.Event()
        self.sampler = Sampler(devices, self.by_id, self.reflex)
        self.health = HealthChecks(self._facts_for_checks)
        guard = Guard(devices, self.by_id)
        self._profiling = Profiling(devices, self.reflex)
        self._may_launch, self._launches_held = asyncio.Event(), False
        self._unknown: set[str] = set()
        """Tasks that are leaving, and for which the server has booked nothing."""
        self.cache = Cache(cache_folder, self._launches) if cache_folder else None
        self._node = NodeContext(
            reflex=self.reflex,
            session=session,
            hardware=self.sampler.hardware,
            profiling=self._profiling,
            awaited=self.awaited,
            runtime=runtime,
            device_env=device_env,
            changed=self._changed,
            await_memory=guard.await_memory,
            may_launch=self._may_launch,
            health=self.health,
            cache=self.cache,
        )
        self._wanted: set[str] | None = None
        self._running = set(
            map(
                asyncio.create_task,
                (self.sampler.run(), guard.run(), self.health.run(), self._trim()),
            )
        )
        if self.cache:
            self._running.add(asyncio.create_task(self.cache.run()))
        folder.mkdir(exist_ok=True)

    def adopt(self) -> None:
        """Take over what an earlier agent started. The rest waits for new orders."""
        for folder in sorted(self.folder.iterdir()):
            with suppress(OSError, msgspec.DecodeError):
                if (folder / SHIM_FILE).exists():
                    self._begin(
                        msgspec.json.decode((folder / RECORD_FILE).read_bytes(), type=TaskRecord)
                    )

    def follow(self, orders: Orders) -> None:
        self._profiling.hardware = orders.hardware or self._profiling.hardware
        if self.cache:
            self.cache.follow(orders.copies)
        self.health.configure(orders.health_checks)
        self._wanted = {assignment.allocation for assignment in orders.assignments}
        for assignment in orders.assignments:
            if task := self.by_id.get(assignment.allocation):
                task.assign(assignment)
            else:
                self._begin(TaskRecord(assignment))
        self._launches_held = orders.hold_launches
        for task in self.by_id.values():
            if task.id not in self._wanted and task.status.phase is not Phase.EXITED:
                self._unknown.add(task.id)
                task.abandon()
                task.kill_within(DEFAULT_MAX_GRACE_NS)
        self._allow_launches()

    def spent(self) -> list[Task]:
        """Tasks whose end the server has committed, or that it never knew."""
        wanted = self._wanted
        exited = (task for task in self.by_id.values() if task.status.phase is Phase.EXITED)
        unwanted = [] if wanted is None else [task for task in exited if task.id not in wanted]
        return [task for task in unwanted if not results.are_owed(task.folder)]

    async def forget(self, task: Task) -> None:
        del self.by_id[task.id]
        await asyncio.to_thread(scratch.remove, str(task.folder))

    def _launches(self) -> list[Launch]:
        tasks = self.by_id.values()
        return [task.assignment.launch for task in tasks if task.status.phase is not Phase.EXITED]

    async def _trim(self) -> None:
        """With or without a server."""
        while True:
            await asyncio.sleep(TRIM_EVERY_S)
            for task in list(self.by_id.values()):
                output.trim(task.folder / LOG_FILE)
                await asyncio.sleep(0)

    def _facts_for_checks(self) -> dict[str, str]:
        busy = {index for task in self.by_id.values() if task.running for index in task.devices}
        idle = (str(n) for n in range(len(self.sampler.hardware().devices)) if n not in busy)
        return {"TIDELANE_NODE": self.folder.parent.name, "TIDELANE_IDLE_GPUS": ",".join(idle)}

    def _begin(self, record: TaskRecord) -> None:
        task = Task(self._node, self.folder / record.assignment.allocation, record)
        self.by_id[task.id] = task
        self._running.add(running := asyncio.create_task(task.run()))
        running.add_done_callback(self._running.discard)

    def _changed(self, task: Task) -> None:
        self.unreported[task.id] = task
        self.news.set()
        if task.status.phase is Phase.EXITED and task.id in self._unknown:
            self._unknown.remove(task.id)
            self._allow_launches()

    def _allow_launches(self) -> None:
        if self._launches_held or self._unknown:
            self._may_launch.clear()
        else:
            self._may_launch.set()
