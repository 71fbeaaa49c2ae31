"""One allocation on its node, from its launch to the report of its end."""

import asyncio
import logging
import re
import signal
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from tidelane.agent import faults, results
from tidelane.agent.control import FOLDER, Control
from tidelane.agent.data.cache import Cache
from tidelane.agent.data.checkpoint_sync import CheckpointSync
from tidelane.agent.health_checks import HealthChecks
from tidelane.agent.interceptor import Interceptor
from tidelane.agent.memory_limits import framework_env
from tidelane.agent.offload import Failed
from tidelane.agent.offload.servers import SERVERS
from tidelane.agent.plugin.host import Plugin
from tidelane.agent.process_tree import signal_one
from tidelane.agent.replica import Replica
from tidelane.agent.runtime import Ending, Running, Runtime
from tidelane.agent.shim import LOG_FILE
from tidelane.agent.supervisor import NodeServices, Supervisor
from tidelane.agent.task_orders import TaskOrders, TaskRecord
from tidelane.host.daemon import race
from tidelane.host.listening import free_port
from tidelane.model.errors import TidelaneError
from tidelane.model.protocol import Assignment, Barrier, Launch
from tidelane.model.reports import PROGRAM, Status
from tidelane.model.states import Goal, Phase

log = logging.getLogger(__name__)

KILL_AGAIN_S = 0.1
OUTPUTS_HOLD_S = 600.0
"""How long a job that has exited counts as running while its outputs are sent."""


@dataclass(frozen=True)
class NodeContext(NodeServices):
    runtime: Runtime
    device_env: Callable[[Launch], Mapping[str, str]]
    changed: Callable[["Task"], None]
    await_memory: Callable[["Task"], Awaitable[None]]
    may_launch: asyncio.Event
    health: HealthChecks
    cache: Cache | None = None
    """None on a node that runs pods."""


class Task:
    def __init__(self, node: NodeContext, folder: Path, record: TaskRecord) -> None:
        self._node, self.folder, self._orders = node, folder, TaskOrders(folder, record)
        self.id = record.assignment.allocation
        self.status = Status(self.id, Phase.STARTING)
        self.running: Running | None = None
        self._control = Control(folder, self.refresh)
        self._plugin = Plugin(folder / FOLDER)
        self._supervisor = Supervisor(self, node, self._orders, self._control, self._plugin)
        self._ending: Ending | None = None
        self.fault = ""
        self._checkpoints = CheckpointSync(folder, record.assignment.launch)

    @property
    def assignment(self) -> Assignment:
        return self._orders.assignment

    @property
    def replica(self) -> Replica | None:
        return self._supervisor.replica

    @property
    def interceptor(self) -> Interceptor | None:
        return self._supervisor.interceptor

    @property
    def devices(self) -> tuple[int, ...]:
        return self.assignment.launch.devices

    def assign(self, assignment: Assignment) -> None:
        """Its launch stays as it was: a changed spec gets new allocations."""
        current = self.assignment
        if assignment.kill_after_ns is not None:
            self.kill_within(assignment.kill_after_ns)
        if assignment.order > current.order and current.goal is not Goal.STOP:
            self._take(replace(assignment, launch=current.launch))
        elif (assignment.order, assignment.goal) == (current.order, current.goal):
            was_loading = self._supervisor.is_loading
            self._orders.move_barrier(assignment.barrier)
            if was_loading:
                self._orders.news.set()

    def abandon(self, fault: str = "") -> None:
        """Stop it on the node's own authority."""
        self.fault = self.fault or fault
        self._take(replace(self.assignment, goal=Goal.STOP, barrier=Barrier.OPEN))

    def kill(self, fault: str) -> None:
        """The same without grace, for work that is harming others."""
        self.abandon(fault)
        if self.running:
            _kill(self.running)

    def kill_within(self, time_ns: int) -> None:
        self._orders.kill_within(time_ns)

    def complain(self, fault: str) -> None:
        """Tell the core that the rung which it has taken is not enough."""
        self._publish(replace(self.status, fault=fault))

    def pace(self, beside_replica: bool) -> None:
        self._control.pace(beside_replica and self.assignment.launch.yields)

    def measured(self, held_mib: tuple[int, ...]) -> None:
        """Tell its processes what the driver says that they hold on each shared GPU."""
        self._control.measured(held_mib)

    @property
    def can_shrink(self) -> bool:
        """Whether it has processes that will empty their cache when they hear of an overrun."""
        return bool(self._control.members)

    @property
    def is_paused(self) -> bool:
        yielder = self._node.reflex.yielders.get(self.id)
        return self.status.phase is Phase.PAUSED or bool(yielder and yielder.paused_since_ns)

    def refresh(self) -> None:
        """Tell of a new checkpoint, or of a change in how it could offload."""
        if self.running:
            self._publish(replace(self.status, **self._news()))

    async def run(self) -> None:
        """Whatever goes wrong, it ends with a report, and only when the work is gone."""
        try:
            begun = await self._begin()
        except Exception as error:
            begun = Ending(launched=False, fault=self._describe(error))
        self._checkpoints.hand_over()
        if isinstance(begun, Ending):
            self._ending = begun
        else:
            self.running = begun
            await race(self._await_ending(begun), self._obey_or_kill(begun))
            await self._supervisor.close()
            self.running = None
        self._control.close()
        assert self._ending
        fault = self.fault or self._ending.fault
        try:
            fault = fault or self._plugin.report().refusal
        except Exception:
            log.exception("cannot read the last report of %s", self.id)
        ending = replace(self._ending, fault=self._without_paths(fault))
        if not (ending.stopped or ending.node_fault):
            node_fault = await self._check_node(wait=bool(ending.exit_code or fault))
            ending = replace(ending, node_fault=node_fault)
        disk_full = not ending.launched and fault.startswith(faults.DISK_FULL)
        if self.assignment.launch.spec.checkpoints:
            await race(self._checkpoints.sent(OUTPUTS_HOLD_S), self._orders.await_end_of_grace())
        delivery = None
        if results.are_owed(self.folder):
            delivery = asyncio.create_task(results.deliver(self.folder))
            if not ending.stopped:
                await race(
                    asyncio.wait([delivery], timeout=OUTPUTS_HOLD_S), self._orders.await_recall()
                )
        self.report(Phase.EXITED, self.assignment.order, disk_full=disk_full, **asdict(ending))
        if delivery:
            await delivery

    async def _check_node(self, wait: bool) -> str:
        """Why the node fails the site's checks. Only a job waits, and only until it is recalled."""
        health = self._node.health
        if not (wait and health.exist) or self.assignment.launch.is_service:
            health.run_soon()
            return ""
        verdict = asyncio.create_task(health.verdict())
        await race(asyncio.wait([verdict]), self._orders.await_recall())
        return verdict.result() if verdict.done() else ""

    def _describe(self, error: Exception) -> str:
        if isinstance(error, Failed | TidelaneError):
            return str(error)
        if not isinstance(error, OSError):
            log.error("the task %s failed", self.id, exc_info=error)
        return faults.describe(error, str(self.folder))

    def _without_paths(self, fault: str) -> str:
        """Every user sees a fault, so the spec's paths go to the log, which only its owner sees."""
        launch, public = self.assignment.launch, fault
        for program in launch.command[:1]:
            if fault.startswith(named := f"{program[-faults.MAX_LENGTH :]}: "):
                public = f"{PROGRAM}: {fault.removeprefix(named)}"
        names = dict.fromkeys(launch.command[:1], PROGRAM)
        names |= {launch.workdir or "": "its workdir"}
        names |= {volume.partition(":")[0]: "such volume" for volume in launch.spec.volumes}
        for path in sorted(names, key=len, reverse=True):
            if "/" in path.rstrip("/"):
                whole = rf"(?<![\w/]){re.escape(path)}(?![\w/])"
                public = names[path].join(re.split(whole, public))
        if public != fault:
            with suppress(OSError), (self.folder / LOG_FILE).open("a") as file:
                file.write(f"tidelane: {fault}\n")
        return public

    def _take(self, assignment: Assignment) -> None:
        self._orders.take(assignment)
        if self.replica and assignment.goal is not Goal.RUN:
            self.replica.accepting = False
        if self.interceptor and assignment.goal is Goal.STOP:
            self.interceptor.stop()

    async def _begin(self) -> Running | Ending:
        node, launch = self._node, self.assignment.launch
        if self.folder.exists() and (found := await node.runtime.adopt(self.folder)):
            with suppress(OSError):  # Work that runs must be adopted even without its socket.
                await self._control.open()
            return found
        if self.assignment.goal is Goal.STOP:
            return Ending(stopped=True)
        if self.assignment.started:
            return Ending(fault="its node has no trace of it")
        if not node.may_launch.is_set():
            await race(self._await_turn(), self._orders.await_stop())
        if failure := await self._check_node(wait=not self.assignment.hand_over):
            return Ending(launched=False, fault=f"its node fails {failure}", node_fault=failure)
        if self.devices and not node.hardware().emulated:
            await race(self.await_memory(), self._orders.await_stop())
        if self._orders.told_to_stop.is_set():
            return Ending(stopped=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        node.runtime.prepare(self.folder, launch)
        if node.cache and (launch.data or launch.spec.checkpoints):
            await race(self._await_data(node.cache), self._orders.await_stop())
            if self._orders.told_to_stop.is_set():
                return Ending(stopped=True)
            launch = self.assignment.launch
        env = {**launch.env, **node.device_env(launch)}
        env |= self._control.furnish(launch, node.hardware().emulated)
        env |= self._plugin.install(launch, env)
        if launch.devices:
            env |= framework_env(launch, node.profiling.grant(launch))
        if server := SERVERS.get(launch.spec.offload):
            env |= server.env
        if launch.is_service:
            self._orders.record.port = free_port()
            env["PORT"] = str(self._orders.record.port)
        await self._control.open()
        self._orders.write()  # Work that the next agent could not find must not start.
        return await node.runtime.start(self.folder, launch, env)

    async def _await_data(self, cache: Cache) -> None:
        launch = await cache.furnish(self.assignment.launch)
        self._orders.record.assignment = replace(self.assignment, launch=launch)
        if launch.spec.checkpoints:
            await self._checkpoints.restore()

    async def _await_turn(self) -> None:
        await self._node.may_launch.wait()

    async def await_memory(self) -> None:
        await self._node.await_memory(self)

    async def _await_ending(self, running: Running) -> None:
        try:
            self._ending = await running.ending()
        except Exception as error:
            self._ending = Ending(fault=self._describe(error))
            while _kill(running):
                await asyncio.sleep(KILL_AGAIN_S)

    async def _obey_or_kill(self, running: Running) -> None:
        try:
            await race(self._supervisor.obey(running), self._orders.await_kill_time())
        except Exception as error:
            self.abandon(self._describe(error))
        running.stop()
        while True:
            _kill(running)
            await asyncio.sleep(KILL_AGAIN_S)

    def report(self, phase: Phase, order: int, **facts: Any) -> None:
        self._publish(replace(Status(self.id, phase, order), **facts, **self._news()))

    def _news(self) -> dict[str, Any]:
        ladder, prepared = self._supervisor.ladder, self._supervisor.prepared
        outlook = ladder.mover.outlook()._asdict() if ladder else {}
        return {"saved_ns": self._control.saved_ns(), "prepared": prepared, **outlook}

    def _publish(self, status: Status) -> None:
        if status != self.status:
            self.status = status
            self._node.changed(self)


def _kill(running: Running) -> list[int]:
    for pid in (pids := running.pids()):
        signal_one(pid, signal.SIGKILL)
    return pids
