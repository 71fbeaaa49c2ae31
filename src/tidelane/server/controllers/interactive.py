"""Ending the notebooks and shells that idle."""

import asyncio
from dataclasses import dataclass

from tidelane.accounting.use import is_busy
from tidelane.model.changes import Decision
from tidelane.model.events import Cancel, Event, Warn
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import Stage
from tidelane.model.units import MINUTE, SECOND, format_duration, roughly
from tidelane.server.context import Context
from tidelane.server.controllers import Controller
from tidelane.server.links.node_client import tell

# Idleness is counted in looks, so time in which the server was frozen or away ends no job.
LOOK_EVERY_NS = SECOND // 2
MAX_NOTICE_NS = 5 * MINUTE
_WARNING = "it is idle, and will be ended"


@dataclass
class _Clock:
    idle_ns: int = 0
    warning: asyncio.Task[None] | None = None
    """Takes it to the job's node. The job does not end before that has worked or failed."""


class Idlers:
    def __init__(self, server: Context) -> None:
        self._server = server
        self._clocks: dict[str, _Clock] = {}
        self._telling: set[asyncio.Task[None]] = set()
        for allocation in server.state.allocations.values():
            self._follow(allocation)
        server.cluster.listeners.append(self._committed)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_NS / SECOND)
            self.look()

    def look(self) -> None:
        state = self._server.state
        for id_, clock in list(self._clocks.items()):
            if (members := state.members(id_)) and not state.workloads[id_].outcome:
                self._look_at(state.workloads[id_], members, clock)
            else:
                del self._clocks[id_]

    def _look_at(self, job: Workload, members: list[Allocation], clock: _Clock) -> None:
        state, post = self._server.state, self._server.cluster.post
        loads = [state.loads[member.id] for member in members if member.id in state.loads]
        holding = (m.stage in (Stage.RUNNING, Stage.USER_PAUSED) for m in members)
        silent = any(state.nodes[member.node].silent for member in members)
        if any(map(is_busy, loads)):
            # A warning is journaled and a clock is not, so one may be left from before a restart.
            if members[0].stage is Stage.RUNNING and members[0].cause.startswith(_WARNING):
                post(Warn(job.id, ""))
            clock.idle_ns, clock.warning = 0, None
        elif loads and all(holding) and not (silent or any(load.paused for load in loads)):
            clock.idle_ns += LOOK_EVERY_NS
            timeout_ns = job.job.idle_timeout or 0
            left_ns = timeout_ns - clock.idle_ns
            if clock.warning and clock.warning.done() and left_ns <= 0:
                post(Cancel(job.id, f"it was idle for {format_duration(timeout_ns)}"))
            elif not clock.warning and left_ns <= min(timeout_ns // 2, MAX_NOTICE_NS):
                warning = f"{_WARNING} in {roughly(left_ns)} unless it computes"
                post(Warn(job.id, warning))
                clock.warning = asyncio.create_task(tell(state, members[0], warning))
                self._telling.add(clock.warning)
                clock.warning.add_done_callback(self._telling.discard)

    def _committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            if change.before is None and isinstance(change.after, Allocation):
                self._follow(change.after)

    def _follow(self, allocation: Allocation) -> None:
        job = self._server.state.workloads.get(allocation.workload)
        if job and not job.is_service and job.job.idle_timeout:
            self._clocks[job.id] = _Clock()


def begin(context: Context) -> Controller:
    return Idlers(context).watch()
