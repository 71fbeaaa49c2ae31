"""The gateway and the nodes' reflex: demand is reported, and pauses the jobs beside replicas."""

from collections.abc import Callable

import numpy as np

from tidelane.model.events import DemandSeen, Event
from tidelane.model.reports import Demand
from tidelane.model.units import SECOND
from tidelane.sim.clock import Clock
from tidelane.sim.serving import Serving
from tidelane.sim.training import Training

TICK_NS = 5 * SECOND
_TICKS_AT_ONCE = 4096


class Gateway:
    def __init__(self, clock: Clock, post: Callable[[Event], None]) -> None:
        self.services: list[Serving] = []
        self.ticks = Clock()
        """Kept apart, since traffic alone is no reason for a run to go on."""
        self._clock, self._post = clock, post
        self._told: tuple[Demand, ...] = ()
        self._slowed: dict[Training, float] = {}
        self._ahead: list[list[float]] = []
        """For each half tick to come, the nearest last, every service's demand."""

    def add(self, serving: Serving) -> None:
        if not self.services:
            self.ticks.at(self._clock.now, self._tick)
        self.services.append(serving)
        self._ahead.clear()

    def _tick(self) -> None:
        if not self._ahead:
            times_s = (self._clock.now + np.arange(2 * _TICKS_AT_ONCE) * TICK_NS / 2) / SECOND
            demands = [np.interp(times_s, s.times_s, s.demand) for s in self.services]
            self._ahead = np.array(demands).T[::-1].tolist()
        self._report(self._ahead.pop())
        self._pause_jobs(self._ahead.pop())
        self.ticks.after(TICK_NS, self._tick)

    def _report(self, replicas: list[float]) -> None:
        demands = []
        for serving, demand in zip(self.services, replicas, strict=True):
            requests = demand * serving.service.service.concurrency
            serving.observe(self._clock.now, requests)
            demands.append(Demand(serving.service.id, requests, requests))
        if tuple(demands) != self._told:
            self._told = tuple(demands)
            self._post(DemandSeen("gateway", self._told))

    def _pause_jobs(self, replicas: list[float]) -> None:
        """A job stands still while any replica on one of its GPUs has a request."""
        slowed: dict[Training, float] = {}
        for serving, demand in zip(self.services, replicas, strict=True):
            for replica, busy in serving.busy(demand):
                for card in replica.cards:
                    for task in card:
                        if task is not replica and isinstance(job := task.program, Training):
                            slowed[job] = max(slowed.get(job, 0), busy)
        for job in self._slowed | slowed:
            job.leave(1 - slowed.get(job, 0))
        self._slowed = slowed
