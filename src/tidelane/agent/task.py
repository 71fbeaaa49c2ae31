"""One allocation on its node, led to whatever its latest order says."""

import asyncio
import logging
import math
import re
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import aiohttp
import msgspec
from msgspec.structs import asdict, replace

from tidelane.agent import faults, results
from tidelane.agent.control import FOLDER, Control
from tidelane.agent.data.cache import Cache
from tidelane.agent.data.checkpoint_sync import CheckpointSync
from tidelane.agent.interceptor import Interceptor
from tidelane.agent.ladder import Ladder
from tidelane.agent.memory_limits import framework_env
from tidelane.agent.offload import Failed
from tidelane.agent.offload.servers import SERVERS
from tidelane.agent.plugin.host import Plugin
from tidelane.agent.process_tree import signal_one
from tidelane.agent.profiling import Profiling
from tidelane.agent.reflex import Reflex
from tidelane.agent.replica import Replica
from tidelane.agent.runtime import Ending, Running, Runtime
from tidelane.agent.shim import LOG_FILE
from tidelane.host.daemon import race, woken
from tidelane.host.home import write_private
from tidelane.host.listening import free_port
from tidelane.model.errors import TidelaneError
from tidelane.model.hardware import Hardware
from tidelane.model.protocol import Assignment, Barrier, Launch
from tidelane.model.reports import PROGRAM, Status
from tidelane.model.states import Goal, Phase
from tidelane.model.units import SECOND

log = logging.getLogger(__name__)

RECORD_FILE = "task.json"
PLUGIN_POLL_S = KILL_AGAIN_S = 0.1
LEADER_MARGIN_S = 5.0
"""How long past its leader's time to drain a follower waits for word of it."""
OUTPUTS_HOLD_S = 600.0
"""How long a job that has exited counts as running while its outputs are sent."""


class TaskRecord(msgspec.Struct):
    """What the next agent needs to take a task over, even while the server is away."""

    assignment: Assignment
    port: int = 0
    offloaded: bool = msgspec.field(default=False, name="parked")
    """Set before an offload begins, and cleared when its state is back."""


@runtime_checkable
class Noticed(Protocol):
    """Work that can be told of its eviction before it gets SIGTERM."""

    def give_notice(self) -> None: ...


@runtime_checkable
class Awaited(Protocol):
    """Running work that someone else starts, as the kubelet does a pod. It may take minutes."""

    port: int

    async def begun(self) -> None: ...


@dataclass(frozen=True)
class NodeContext:
    runtime: Runtime
    reflex: Reflex
    session: aiohttp.ClientSession
    device_env: Callable[[Launch], Mapping[str, str]]
    changed: Callable[["Task"], None]
    hardware: Callable[[], Hardware]
    await_memory: Callable[["Task"], Awaitable[None]]
    profiling: Profiling
    may_launch: asyncio.Event
    awaited: asyncio.Event
    """Set when a request begins to wait for a pod that sleeps."""
    cache: Cache | None = None
    """None on a node that runs pods."""


class Task:
    def __init__(self, node: NodeContext, folder: Path, record: TaskRecord) -> None:
        self._node, self.folder, self._record = node, folder, record
        self.id = record.assignment.allocation
        self.status = Status(self.id, Phase.STARTING)
        self.running: Running | None = None
        self.replica: Replica | None = None
        self.interceptor: Interceptor | None = None
        self._control = Control(folder, self.refresh)
        self._plugin = Plugin(folder / FOLDER)
        self._ready = asyncio.Event()
        self._ladder: Ladder | None = None
        self._ordered, self._told_to_stop = asyncio.Event(), asyncio.Event()
        self._ending: Ending | None = None
        self._fault = ""
        self._kill_at_s, self._hurried = math.inf, asyncio.Event()
        self._checkpoints = CheckpointSync(folder, record.assignment.launch)
        self._grace_ends_s = 0.0
        self._prepared, self._barrier_moved = 0, asyncio.Event()

    @property
    def assignment(self) -> Assignment:
        return self._record.assignment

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
            was_loading = self._is_loading
            self._record.assignment = replace(current, barrier=assignment.barrier)
            self._barrier_moved.set()
            if was_loading:
                self._ordered.set()

    def abandon(self, fault: str = "") -> None:
        """Stop it on the node's own authority."""
        self._fault = self._fault or fault
        self._take(replace(self.assignment, goal=Goal.STOP, barrier=Barrier.OPEN))

    def kill(self, fault: str) -> None:
        """The same without grace, for work that is harming others."""
        self.abandon(fault)
        if self.running:
            _kill(self.running)

    def kill_within(self, time_ns: int) -> None:
        """Cut short the time to stop that its launch gave it."""
        self._kill_at_s = min(self._kill_at_s, time.monotonic() + time_ns / SECOND)
        self._hurried.set()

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

    @property
    def _is_loading(self) -> bool:
        """A follower has no health check, so it is taken to be ready when its leader is."""
        assignment = self.assignment
        if assignment.launch.leader:
            return not assignment.order and assignment.barrier is not Barrier.OPEN
        return self.replica is not None and not self.replica.ready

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
            self._node.reflex.unregister(self.id)
            if self.interceptor:
                await self.interceptor.close()
            self.running = self.replica = self.interceptor = self._ladder = None
        self._control.close()
        assert self._ending
        fault = self._fault or self._ending.fault
        try:
            fault = fault or self._plugin.report().refusal
        except Exception:
            log.exception("cannot read the last report of %s", self.id)
        ending = replace(self._ending, fault=self._without_paths(fault))
        disk_full = not ending.launched and fault.startswith(faults.DISK_FULL)
        if self.assignment.launch.spec.checkpoints:
            await race(self._checkpoints.sent(OUTPUTS_HOLD_S), self._await_end_of_grace())
        delivery = None
        if results.are_owed(self.folder):
            delivery = asyncio.create_task(results.deliver(self.folder))
            if not ending.stopped:
                await race(asyncio.wait([delivery], timeout=OUTPUTS_HOLD_S), self._await_recall())
        self._report(Phase.EXITED, self.assignment.order, disk_full=disk_full, **asdict(ending))
        if delivery:
            await delivery

    async def _await_recall(self) -> None:
        """Returns when its GPUs are wanted."""
        while self.assignment.goal is Goal.RUN:
            await woken(self._barrier_moved)

    async def _await_end_of_grace(self) -> None:
        await self._await_stop()
        await race(asyncio.sleep(self._grace_ends_s - time.monotonic()), self._await_kill_time())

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
        self._record.assignment = assignment
        self._barrier_moved.set()
        if self.replica and assignment.goal is not Goal.RUN:
            self.replica.accepting = False
        if assignment.goal is Goal.STOP and not self._grace_ends_s:
            self._grace_ends_s = time.monotonic() + assignment.launch.grace_ns / SECOND
        if self.interceptor and assignment.goal is Goal.STOP:
            self.interceptor.stop()
        (self._told_to_stop if assignment.goal is Goal.STOP else self._ordered).set()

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
            await race(self._await_turn(), self._await_stop())
        if self.devices and not node.hardware().emulated:
            await race(self._await_memory(), self._await_stop())
        if self._told_to_stop.is_set():
            return Ending(stopped=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        node.runtime.prepare(self.folder, launch)
        if node.cache and (launch.data or launch.spec.checkpoints):
            await race(self._await_data(node.cache), self._await_stop())
            if self._told_to_stop.is_set():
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
            self._record.port = free_port()
            env["PORT"] = str(self._record.port)
        await self._control.open()
        self._write_record()  # Work that the next agent could not find must not start.
        return await node.runtime.start(self.folder, launch, env)

    async def _await_data(self, cache: Cache) -> None:
        launch = await cache.furnish(self.assignment.launch)
        self._record.assignment = replace(self.assignment, launch=launch)
        if launch.spec.checkpoints:
            await self._checkpoints.restore()

    async def _await_turn(self) -> None:
        await self._node.may_launch.wait()

    async def _await_kill_time(self) -> None:
        while (left_s := self._kill_at_s - time.monotonic()) > 0:
            await woken(self._hurried, left_s if left_s < math.inf else None)

    async def _await_memory(self) -> None:
        await self._node.await_memory(self)

    async def _await_stop(self) -> None:
        await self._told_to_stop.wait()

    async def _await_ending(self, running: Running) -> None:
        try:
            self._ending = await running.ending()
        except Exception as error:
            self._ending = Ending(fault=self._describe(error))
            while _kill(running):
                await asyncio.sleep(KILL_AGAIN_S)

    async def _obey_or_kill(self, running: Running) -> None:
        try:
            await race(self._obey(running), self._await_kill_time())
        except Exception as error:
            self.abandon(self._describe(error))
        running.stop()
        while True:
            _kill(running)
            await asyncio.sleep(KILL_AGAIN_S)

    async def _obey(self, running: Running) -> None:
        launch, record = self.assignment.launch, self._record
        watches = []
        if isinstance(running, Awaited):
            await race(running.begun(), self._await_stop())
            record.port = running.port
            if launch.serving and launch.serving.port:
                return await self._intercept_and_obey(running, launch.serving.port)
        if launch.serving:
            self.replica = Replica(launch, running.host, record.port, record.offloaded)
            watches += [self._watch_health(self.replica), self._attend_start()]
        elif launch.leader and self.devices:
            watches.append(self._attend_follower_start())
        return await self._follow_until_stopped(running, self._node.session, watches)

    async def _intercept_and_obey(self, running: Running, port: int) -> None:
        """A user's pod is served to its end, and so through its grace."""
        node, launch = self._node, self.assignment.launch
        self.interceptor = interceptor = Interceptor(launch, running, node.reflex, node.awaited.set)

        async def find_server() -> None:
            host = (await interceptor.listening()).host
            self.replica = Replica(launch, host, port, self._record.offloaded)

        if self.assignment.goal is Goal.STOP:
            self._told_to_stop.set()
        await race(find_server(), self._await_stop())
        serving = (
            [interceptor.run(self.replica, self._became_ready, self.complain)]
            if self.replica
            else []
        )
        await race(self._follow_until_stopped(running, interceptor.session, []), *serving)

    async def _follow_until_stopped(
        self,
        running: Running,
        session: aiohttp.ClientSession,
        watches: list[Coroutine[Any, Any, None]],
    ) -> None:
        node = self._node
        self._ladder = Ladder(
            self.assignment, running, self.replica, self._control, self._plugin, node.reflex,
            session, node.hardware(),
        )  # fmt: skip
        if self.assignment.goal is Goal.STOP:
            self._told_to_stop.set()
        await race(self._follow_orders(self._ladder), self._await_stop(), *watches)
        if not self._fault:
            await race(self._let_requests_end(), self._await_barrier(Barrier.BROKEN))
        node.reflex.unregister(self.id)
        self._control.announce_stop()
        if self.assignment.notice and isinstance(running, Noticed):
            running.give_notice()
        running.stop()
        await asyncio.Event().wait()

    async def _let_requests_end(self) -> None:
        if self.replica:
            await self.replica.drain()
            self._report_prepared()
        elif leader := self.assignment.launch.leader:
            with suppress(TimeoutError):
                async with asyncio.timeout(leader.drain_ns / SECOND + LEADER_MARGIN_S):
                    await self._pass_barrier()

    async def _pass_barrier(self) -> None:
        """Returns when every member of its replica is prepared for the order."""
        self._report_prepared()
        await self._await_barrier(Barrier.OPEN)

    def _report_prepared(self) -> None:
        if self.assignment.barrier is Barrier.CLOSED:
            self._prepared = self.assignment.order
            self.refresh()

    async def _await_barrier(self, wanted: Barrier) -> None:
        while self.assignment.barrier is not wanted:
            await woken(self._barrier_moved)

    async def _await_restore(self) -> None:
        await self._await_memory()
        await self._pass_barrier()

    def _became_ready(self) -> None:
        self._ready.set()
        self._ordered.set()

    async def _watch_health(self, replica: Replica) -> None:
        await replica.watch(self._node.session, self._became_ready)
        self.abandon("failed its health check")

    async def _attend_start(self) -> None:
        if self.devices:
            await race(self._let_profile(), self._await_ready())
            await self._give_grant()  # For a program that starts its server once it is ready.
        await asyncio.Event().wait()

    async def _attend_follower_start(self) -> None:
        """It takes no turn to load, or two replicas could each hold a node of the other."""
        await self._await_plugin()
        await self._give_grant()
        await asyncio.Event().wait()

    async def _await_plugin(self) -> None:
        while self._plugin.report().missing_flags is None:
            await asyncio.sleep(PLUGIN_POLL_S)

    async def _let_profile(self) -> None:
        await self._await_plugin()
        async with self._node.profiling.alone(self.assignment.launch):
            await self._give_grant()
            await asyncio.Event().wait()

    async def _give_grant(self) -> None:
        if self._plugin.awaits_grant:
            grant = await self._node.profiling.measured_grant(self.assignment.launch)
            try:
                self._plugin.give(grant)
            except OSError as error:
                self.abandon(f"its node cannot write its grant: {error.strerror}")

    async def _await_ready(self) -> None:
        await self._ready.wait()

    async def _follow_orders(self, ladder: Ladder) -> None:
        while True:
            assignment = self.assignment
            try:
                if phase := await self._carry_out(assignment.goal, ladder):
                    self._report(phase, assignment.order)
            except Failed as failure:
                phase = Phase.OFFLOADED if assignment.goal is Goal.RUN else Phase.RUNNING
                self._report(phase, assignment.order, fault=str(failure))
            await woken(self._ordered)

    async def _carry_out(self, goal: Goal, ladder: Ladder) -> Phase | None:
        # Written first: an agent that came back to an older order would undo this one.
        self._record.offloaded |= goal is Goal.OFFLOAD
        if self.assignment.order:
            self._save()
        if goal is Goal.PAUSE:
            await ladder.pause()
            return Phase.PAUSED
        if goal is Goal.OFFLOAD:
            await ladder.offload(self._pass_barrier)
            return Phase.OFFLOADED
        if goal is Goal.STOP or self._is_loading:
            return None
        await ladder.run(self._await_restore if self._record.offloaded else None)
        if self._record.offloaded:
            self._record.offloaded = False
            self._save()
        return Phase.RUNNING

    def _report(self, phase: Phase, order: int, **facts: Any) -> None:
        self._publish(replace(Status(self.id, phase, order), **facts, **self._news()))

    def _news(self) -> dict[str, Any]:
        outlook = self._ladder.mover.outlook()._asdict() if self._ladder else {}
        return {"saved_ns": self._control.saved_ns(), "prepared": self._prepared, **outlook}

    def _publish(self, status: Status) -> None:
        if status != self.status:
            self.status = status
            self._node.changed(self)

    def _save(self) -> None:
        try:
            self._write_record()
        except OSError as error:
            log.warning("cannot write to %s: %s", self.folder, error.strerror)

    def _write_record(self) -> None:
        # The environment may hold secrets, and only a launch needs it.
        bare = replace(self.assignment, launch=replace(self.assignment.launch, env={}))
        record = replace(self._record, assignment=bare)
        write_private(self.folder / RECORD_FILE, msgspec.json.encode(record))


def _kill(running: Running) -> list[int]:
    for pid in (pids := running.pids()):
        signal_one(pid, signal.SIGKILL)
    return pids
