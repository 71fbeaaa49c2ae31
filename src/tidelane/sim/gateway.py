"""The gateway and the nodes' reflex: demand is reported, and pauses the jobs beside replicas."""

from collections.abc import Callable
from math import ceil

import numpy as np

from tidelane.model.events import DemandSeen, Event
from tidelane.model.reports import Demand
from tidelane.model.units import NEVER, SECOND
from tidelane.sim.agents import Agents
from tidelane.sim.clock import Clock
from tidelane.sim.serving import Serving
from tidelane.sim.training import Training

TICK_NS = 5 * SECOND
RESOLUTION = 8
"""A gateway counts whole requests, so demand is seen rounded up, to eighths of a replica."""
_TICKS_AT_ONCE = 4096


class Gateway:
    def __init__(self, clock: Clock, agents: Agents, post: Callable[[Event], None]) -> None:
        self.services: list[Serving] = []
        self.next_ns = NEVER
        """Kept off the clock, since traffic alone is no reason for a run to go on."""
        self._clock, self._agents, self._post = clock, agents, post
        self._means: list[float] = []
        """Each service's demand in the middle of this tick."""
        self._told: list[float] = []
        self._slowed: dict[Training, float] = {}
        self._counted_ns = 0
        self._ahead: list[list[float]] = []
        """For each half tick to come, the nearest last, every service's demand."""

    def add(self, serving: Serving) -> None:
        if not self.services:
            self.next_ns = self._clock.now
        self.services.append(serving)
        self._ahead.clear()

    def tick(self) -> None:
        if not self._ahead:
            times_s = (self._clock.now + np.arange(2 * _TICKS_AT_ONCE) * TICK_NS / 2) / SECOND
            curves = [np.interp(times_s, s.times_s, s.demand) for s in self.services]
            self._ahead = np.array(curves).T[::-1].tolist()
        seen, mean = self._ahead.pop(), self._ahead.pop()
        requests = list(map(_counted, self.services, seen))
        for serving, each in zip(self.services, requests, strict=True):
            serving.observe(self._clock.now, each)
        if requests != self._told:
            self._told = requests
            demands = (
                Demand(s.service.id, n, n) for s, n in zip(self.services, requests, strict=True)
            )
            self._post(DemandSeen("gateway", tuple(demands)))
        self._means = mean
        self.next_ns += TICK_NS

    def count_pauses(self) -> None:
        """Bring each task's `paused_ns` up to now."""
        now_ns = self._clock.now
        for job, busy in self._slowed.items():
            for task in job.tasks:
                task.paused_ns += busy * (now_ns - self._counted_ns)
        self._counted_ns = now_ns

    def pause_jobs(self) -> None:
        """A job stands still while any replica on one of its GPUs has a request."""
        if not (self._agents.sharers or self._slowed):
            return
        self.count_pauses()
        demands = dict(zip(self.services, self._means, strict=False))
        slowed: dict[Training, float] = {}
        for replica in self._agents.sharers:
            if isinstance(serving := replica.program, Serving):
                busy = serving.busy(replica, demands.get(serving, 0))
                for task in (task for card in replica.cards for task in card):
                    if isinstance(job := task.program, Training) and task.yields:
                        slowed[job] = max(slowed.get(job, 0), busy)
        for job in self._slowed | slowed:
            job.set_share(1 - slowed.get(job, 0))
        self._slowed = slowed


def _counted(serving: Serving, replicas: float) -> float:
    if serving.noise:
        return serving.noise.peak(replicas * serving.concurrency, TICK_NS)
    return ceil(replicas * RESOLUTION - 1e-9) * serving.concurrency / RESOLUTION
