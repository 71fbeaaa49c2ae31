"""One allocation on its node, led to whatever its latest order says."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import msgspec
from msgspec.structs import asdict, replace

from tidelane.agent.brake import Brake
from tidelane.agent.reflex import Reflex
from tidelane.agent.replica import Replica
from tidelane.agent.runtime import Ending, Running, Runtime
from tidelane.host.daemon import race, woken
from tidelane.host.home import write_private
from tidelane.host.listening import free_port
from tidelane.model.protocol import Assignment, Launch
from tidelane.model.reports import Status
from tidelane.model.states import Goal, Phase

log = logging.getLogger(__name__)

MEMO_FILE = "task.json"
_HOLDER = "order"


class Memo(msgspec.Struct):
    """What the next agent needs to take a task over, even while the server is away."""

    assignment: Assignment
    port: int = 0


@dataclass(frozen=True)
class Surroundings:
    runtime: Runtime
    reflex: Reflex
    session: aiohttp.ClientSession
    device_env: Callable[[Launch], Mapping[str, str]]
    changed: Callable[["Task"], None]


class Task:
    def __init__(self, node: Surroundings, folder: Path, memo: Memo) -> None:
        self._node, self.folder, self._memo = node, folder, memo
        self.id = memo.assignment.allocation
        self.status = Status(self.id, Phase.STARTING)
        self.running: Running | None = None
        self.replica: Replica | None = None
        self._ordered = asyncio.Event()
        self._ending: Ending | None = None
        self._fault = ""

    @property
    def assignment(self) -> Assignment:
        return self._memo.assignment

    def assign(self, assignment: Assignment) -> None:
        """Its launch stays as it was: a changed spec gets new allocations."""
        if assignment.order > self.assignment.order and self.assignment.goal is not Goal.STOP:
            self._memo.assignment = replace(assignment, launch=self.assignment.launch)
            if self.replica:
                self.replica.accepting = assignment.goal is Goal.RUN
            self._ordered.set()

    def abandon(self, fault: str = "") -> None:
        """Stop it on the node's own authority."""
        self._fault = self._fault or fault
        self._memo.assignment = replace(self.assignment, goal=Goal.STOP)
        self._ordered.set()

    async def run(self) -> None:
        try:
            begun = await self._begin()
        except OSError as error:
            begun = Ending(launched=False, fault=str(error))
        if isinstance(begun, Ending):
            self._ending = begun
        else:
            self.running = begun
            await race(self._await_ending(begun), self._obey(begun))
            self._node.reflex.discharge(self.id)
            self.running = self.replica = None
        assert self._ending
        ending = replace(self._ending, fault=self._fault or self._ending.fault)
        self._report(Phase.EXITED, **asdict(ending))

    async def _begin(self) -> Running | Ending:
        if self.folder.exists() and (found := await self._node.runtime.adopt(self.folder)):
            return found
        launch = self.assignment.launch
        if self.assignment.goal is Goal.STOP:
            return Ending(stopped=True)
        if self.assignment.started:
            return Ending(fault="its node has no trace of it")
        env = {**launch.env, **self._node.device_env(launch)}
        if launch.serving:
            self._memo.port = free_port()
            env["PORT"] = str(self._memo.port)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._save()
        return await self._node.runtime.start(self.folder, launch, env)

    async def _await_ending(self, running: Running) -> None:
        self._ending = await running.ending()

    async def _obey(self, running: Running) -> None:
        if serving := self.assignment.launch.serving:
            self.replica = Replica(serving, running.host, self._memo.port)
            await race(self._follow_orders(running), self._watch_health(self.replica))
        else:
            await self._follow_orders(running)
        if self.replica and not self._fault:
            await self.replica.drain()
        self._node.reflex.discharge(self.id)
        running.stop()
        await asyncio.Event().wait()

    async def _watch_health(self, replica: Replica) -> None:
        await replica.watch(self._node.session, self._ordered.set)
        replica.accepting = False
        self.abandon("failed its health check")

    async def _follow_orders(self, running: Running) -> None:
        """Returns when the order is to stop."""
        brake, launch = Brake(running), self.assignment.launch
        if launch.yields:
            self._node.reflex.enlist(self.id, launch.devices, brake)
        while (assignment := self.assignment).goal is not Goal.STOP:
            if assignment.goal is Goal.PAUSE:
                brake.apply(_HOLDER)
                await brake.stopped()
                self._report(Phase.PAUSED, order=assignment.order)
            elif assignment.goal is Goal.OFFLOAD:
                self._report(Phase.RUNNING, order=assignment.order, fault="it cannot offload")
            else:
                brake.release(_HOLDER)
                if self.replica is None or self.replica.ready:
                    self._report(Phase.RUNNING, order=assignment.order)
            if assignment.order:
                self._save()
            await woken(self._ordered)

    def _report(self, phase: Phase, **facts: object) -> None:
        self.status = replace(Status(self.id, phase, self.assignment.order), **facts)
        self._node.changed(self)

    def _save(self) -> None:
        # The environment may hold secrets, and only a launch needs it.
        bare = replace(self.assignment, launch=replace(self.assignment.launch, env={}))
        try:
            write_private(self.folder / MEMO_FILE, msgspec.json.encode(Memo(bare, self._memo.port)))
        except OSError as error:
            log.warning("cannot write to %s: %s", self.folder, error.strerror)
