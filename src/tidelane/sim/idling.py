"""The heartbeats of jobs that have gone idle, from which the core counts their `idle_timeout`."""

from collections.abc import Callable

from tidelane.model.events import Event, Measured
from tidelane.model.reports import Load
from tidelane.model.units import SECOND
from tidelane.sim.agents import Task
from tidelane.sim.clock import Clock

HEARTBEAT_NS = 5 * SECOND
"""The longest gap between reports that the core still counts."""


class IdleReports:
    def __init__(
        self, clock: Clock, post: Callable[[Event], None], count_pauses: Callable[[], None]
    ) -> None:
        self._clock, self._post, self._count_pauses = clock, post, count_pauses
        self._seen_paused_ns: dict[Task, float] = {}
        """For each task that reports, how much of its paused time its heartbeats have shown."""

    def begin(self, task: Task) -> None:
        """It reports for as long as it runs."""
        if task not in self._seen_paused_ns:
            self._count_pauses()
            self._seen_paused_ns[task] = task.paused_ns
            self._beat(task)

    def _beat(self, task: Task) -> None:
        if not task.working:
            del self._seen_paused_ns[task]
            return
        self._count_pauses()
        # A job that is paused for a third of the time is found paused by every third heartbeat.
        paused = task.paused_ns - self._seen_paused_ns[task] >= HEARTBEAT_NS
        self._seen_paused_ns[task] += paused * HEARTBEAT_NS
        load = Load(task.allocation.id, paused=paused, gpu_milli=0)
        self._post(Measured(task.allocation.node, (load,)))
        self._clock.after(HEARTBEAT_NS, self._beat, task)
