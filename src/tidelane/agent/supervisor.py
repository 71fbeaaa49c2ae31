"""Leading work that has started through its orders: run, pause, offload and stop."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import aiohttp

from tidelane.agent.control import Control
from tidelane.agent.interceptor import Interceptor
from tidelane.agent.ladder import Ladder
from tidelane.agent.loading import Loading
from tidelane.agent.offload import Failed
from tidelane.agent.plugin.host import Plugin
from tidelane.agent.profiling import Profiling
from tidelane.agent.reflex import Reflex
from tidelane.agent.replica import Replica
from tidelane.agent.runtime import Running
from tidelane.agent.task_orders import TaskOrders
from tidelane.host.daemon import race, woken
from tidelane.model.hardware import Hardware
from tidelane.model.protocol import Barrier
from tidelane.model.states import Goal, Phase
from tidelane.model.units import SECOND

LEADER_MARGIN_S = 5.0
"""How long past its leader's time to drain a follower waits for word of it."""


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
class NodeServices:
    reflex: Reflex
    session: aiohttp.ClientSession
    hardware: Callable[[], Hardware]
    profiling: Profiling
    awaited: asyncio.Event
    """Set when a request begins to wait for a pod that sleeps."""


class Supervised(Protocol):
    """The task, which answers to the server."""

    fault: str

    def report(self, phase: Phase, order: int, **facts: Any) -> None: ...

    def refresh(self) -> None: ...

    def complain(self, fault: str) -> None: ...

    def abandon(self, fault: str = "") -> None: ...

    async def await_memory(self) -> None: ...


class Supervisor:
    def __init__(
        self,
        task: Supervised,
        node: NodeServices,
        orders: TaskOrders,
        control: Control,
        plugin: Plugin,
    ) -> None:
        self._task, self._node, self._orders = task, node, orders
        self._control, self._plugin = control, plugin
        self._loading = Loading(orders.assignment.launch, plugin, node.profiling, task.abandon)
        self.replica: Replica | None = None
        self.interceptor: Interceptor | None = None
        self.ladder: Ladder | None = None
        self.prepared = 0

    async def close(self) -> None:
        self._node.reflex.unregister(self._orders.assignment.allocation)
        if self.interceptor:
            await self.interceptor.close()
        self.replica = self.interceptor = self.ladder = None

    @property
    def is_loading(self) -> bool:
        """A follower has no health check, so it is taken to be ready when its leader is."""
        assignment = self._orders.assignment
        if assignment.launch.leader:
            return not assignment.order and assignment.barrier is not Barrier.OPEN
        return self.replica is not None and not self.replica.ready

    async def obey(self, running: Running) -> None:
        launch, record = self._orders.assignment.launch, self._orders.record
        watches = []
        if isinstance(running, Awaited):
            await race(running.begun(), self._orders.await_stop())
            record.port = running.port
            if launch.serving and launch.serving.port:
                return await self._intercept_and_obey(running, launch.serving.port)
        if launch.serving:
            self.replica = Replica(launch, running.host, record.port, record.offloaded)
            watches += [self._watch_health(self.replica), self._loading.attend_start()]
        elif launch.leader and launch.devices:
            watches.append(self._loading.attend_follower_start())
        return await self._follow_until_stopped(running, self._node.session, watches)

    async def _intercept_and_obey(self, running: Running, port: int) -> None:
        """A user's pod is served to its end, and so through its grace."""
        node, launch = self._node, self._orders.assignment.launch
        self.interceptor = interceptor = Interceptor(launch, running, node.reflex, node.awaited.set)

        async def find_server() -> None:
            host = (await interceptor.listening()).host
            self.replica = Replica(launch, host, port, self._orders.record.offloaded)

        if self._orders.assignment.goal is Goal.STOP:
            self._orders.told_to_stop.set()
        await race(find_server(), self._orders.await_stop())
        serving = (
            [interceptor.run(self.replica, self._became_ready, self._task.complain)]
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
        self.ladder = Ladder(
            self._orders.assignment, running, self.replica, self._control, self._plugin,
            node.reflex, session, node.hardware(),
        )  # fmt: skip
        if self._orders.assignment.goal is Goal.STOP:
            self._orders.told_to_stop.set()
        await race(self._follow_orders(self.ladder), self._orders.await_stop(), *watches)
        if not self._task.fault:
            await race(self._let_requests_end(), self._orders.await_barrier(Barrier.BROKEN))
        node.reflex.unregister(self._orders.assignment.allocation)
        self._control.announce_stop()
        if self._orders.assignment.notice and isinstance(running, Noticed):
            running.give_notice()
        running.stop()
        await asyncio.Event().wait()

    async def _let_requests_end(self) -> None:
        if self.replica:
            await self.replica.drain()
            self._report_prepared()
        elif leader := self._orders.assignment.launch.leader:
            with suppress(TimeoutError):
                async with asyncio.timeout(leader.drain_ns / SECOND + LEADER_MARGIN_S):
                    await self._pass_barrier()

    async def _pass_barrier(self) -> None:
        """Returns when every member of its replica is prepared for the order."""
        self._report_prepared()
        await self._orders.await_barrier(Barrier.OPEN)

    def _report_prepared(self) -> None:
        if self._orders.assignment.barrier is Barrier.CLOSED:
            self.prepared = self._orders.assignment.order
            self._task.refresh()

    async def _await_restore(self) -> None:
        await self._task.await_memory()
        await self._pass_barrier()

    def _became_ready(self) -> None:
        self._loading.ready.set()
        self._orders.news.set()

    async def _watch_health(self, replica: Replica) -> None:
        await replica.watch(self._node.session, self._became_ready)
        self._task.abandon("failed its health check")

    async def _follow_orders(self, ladder: Ladder) -> None:
        while True:
            assignment = self._orders.assignment
            try:
                if phase := await self._carry_out(assignment.goal, ladder):
                    self._task.report(phase, assignment.order)
            except Failed as failure:
                phase = Phase.OFFLOADED if assignment.goal is Goal.RUN else Phase.RUNNING
                self._task.report(phase, assignment.order, fault=str(failure))
            await woken(self._orders.news)

    async def _carry_out(self, goal: Goal, ladder: Ladder) -> Phase | None:
        # Written first: an agent that came back to an older order would undo this one.
        self._orders.record.offloaded |= goal is Goal.OFFLOAD
        if self._orders.assignment.order:
            self._orders.save()
        if goal is Goal.PAUSE:
            await ladder.pause()
            return Phase.PAUSED
        if goal is Goal.OFFLOAD:
            await ladder.offload(self._pass_barrier)
            return Phase.OFFLOADED
        if goal is Goal.STOP or self.is_loading:
            return None
        await ladder.run(self._await_restore if self._orders.record.offloaded else None)
        if self._orders.record.offloaded:
            self._orders.record.offloaded = False
            self._orders.save()
        return Phase.RUNNING
