"""The gateway: it counts each service's demand, and reports it."""

from collections.abc import Callable
from math import ceil, isfinite

import numpy as np

from tidelane.model.events import DemandSeen, Event
from tidelane.model.reports import Demand
from tidelane.model.units import NEVER, SECOND
from tidelane.sim.clock import Clock
from tidelane.sim.serving import Serving

TICK_NS = 5 * SECOND
RESOLUTION = 8
"""A gateway counts whole requests, so demand is seen rounded up, to eighths of a replica."""
_TICKS_AT_ONCE = 1024


class Gateway:
    def __init__(self, clock: Clock, post: Callable[[Event], None]) -> None:
        self.services: list[Serving] = []
        self.next_ns = NEVER
        """Kept off the clock, since traffic alone is no reason for a run to go on."""
        self._clock, self._post = clock, post
        self._tick_ns = NEVER
        self._unserved = Clock()
        """The requests of this tick that will find their service with no replica."""
        self._demands: list[Demand] = []
        self._ahead: list[list[float]] = []
        """For each half tick to come, the nearest last, every service's demand."""

    def add(self, serving: Serving) -> None:
        if not self.services:
            self.next_ns = self._tick_ns = self._clock.now
        self.services.append(serving)
        self._demands.append(Demand(serving.service.id, -1))
        self._ahead.clear()

    def run(self) -> None:
        before = self._demands.copy()
        self._unserved.advance(self._clock.now)
        if self._clock.now >= self._tick_ns:
            self._tick()
        self.next_ns = min(self._tick_ns, self._unserved.next_ns)
        if self._demands != before:
            self._post(DemandSeen("gateway", tuple(d for d in self._demands if d.peak >= 0)))

    def _tick(self) -> None:
        now_ns, now_s, demands = self._clock.now, self._clock.now / SECOND, self._demands
        self._tick_ns += TICK_NS
        if not self._ahead:
            times_s = (now_ns + np.arange(2 * _TICKS_AT_ONCE) * TICK_NS / 2) / SECOND
            curves = [np.interp(times_s, s.times_s, s.demand) for s in self.services]
            self._ahead = np.array(curves).T[::-1].tolist()
        at_start, in_middle = self._ahead.pop(), self._ahead.pop()
        for index, serving in enumerate(self.services):
            serving.level = in_middle[index]
            peak: float
            in_hand: float
            if requests := serving.requests:
                peak, in_hand = requests.count(now_s)
                if not serving.ready.level and now_s < (next_s := requests.next_s):
                    self._expect(index, next_s)
            else:
                replicas = at_start[index] + serving.blocked
                eighths = ceil(replicas * RESOLUTION - 1e-9)
                peak = in_hand = eighths * serving.concurrency / RESOLUTION
            serving.observe(now_ns, peak)
            if peak != (told := demands[index]).peak or in_hand != told.mean:
                demands[index] = Demand(told.service, peak, in_hand)

    def _expect(self, index: int, at_s: float) -> None:
        """As on a server, a request that finds no replica is reported at once."""
        if isfinite(at_s) and (at_ns := ceil(at_s * SECOND)) < self._tick_ns:
            self._unserved.at(at_ns, self._report_first, index)

    def _report_first(self, index: int) -> None:
        if not (demand := self._demands[index]).peak:
            self._demands[index] = Demand(demand.service, 1, 1)
