"""The gateway: it counts each service's demand, and reports it."""

from collections.abc import Callable
from math import ceil

import numpy as np

from tidelane.model.events import DemandSeen, Event
from tidelane.model.reports import Demand
from tidelane.model.units import MINUTE, NEVER, SECOND
from tidelane.sim.clock import Clock
from tidelane.sim.serving import Serving

TICK_NS = 5 * SECOND
RESOLUTION = 8
"""A gateway counts whole requests, so demand is seen rounded up, to eighths of a replica."""
MAX_DRIFT = 1 / 256
"""Of a replica. A smaller change in demand divides the cards anew only once a minute."""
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
        self._first_requests: tuple[Demand, ...] = ()
        """Reported since the last tick, as if by another gateway, so as not to repeat the rest."""
        self._ahead: list[list[float]] = []
        """For each half tick to come, the nearest last, every service's demand."""

    def add(self, serving: Serving) -> None:
        if not self.services:
            self.next_ns = self._tick_ns = self._clock.now
        self.services.append(serving)
        self._demands.append(Demand(serving.service.id, -1))
        self._ahead.clear()

    def run(self) -> list[Serving]:
        """Returns the services whose level of demand has changed."""
        self._unserved.advance(self._clock.now)
        changed = self._tick() if self._clock.now >= self._tick_ns else []
        self.next_ns = min(self._tick_ns, self._unserved.next_ns)
        return changed

    def _tick(self) -> list[Serving]:
        now_ns, now_s, demands = self._clock.now, self._clock.now / SECOND, self._demands
        self._tick_ns += TICK_NS
        if not self._ahead:
            times_s = (now_ns + np.arange(2 * _TICKS_AT_ONCE) * TICK_NS / 2) / SECOND
            curves = [np.interp(times_s, s.times_s, s.demand) for s in self.services]
            self._ahead = np.array(curves).T[::-1].tolist()
        at_start, in_middle = self._ahead.pop(), self._ahead.pop()
        drift = 0 if now_ns % MINUTE < TICK_NS else MAX_DRIFT
        changed, has_news = [], False
        for index, serving in enumerate(self.services):
            if abs(in_middle[index] - serving.level) > drift:
                serving.level = in_middle[index]
                changed.append(serving)
            peak: float
            in_hand: float
            if requests := serving.requests:
                peak, in_hand = requests.count(now_s)
                if not (peak or serving.ready.level):
                    self._expect(serving, requests.next_s)
            else:
                replicas = at_start[index] + serving.blocked
                eighths = ceil(replicas * RESOLUTION - 1e-9)
                peak = in_hand = eighths * serving.concurrency / RESOLUTION
            serving.observe(now_ns, peak)
            if peak != (told := demands[index]).peak or in_hand != told.mean:
                demands[index], has_news = Demand(told.service, peak, in_hand), True
        if self._first_requests:
            self._first_requests = ()
            self._post(DemandSeen("first requests", ()))
        if has_news:
            self._post(DemandSeen("gateway", tuple(demands)))
        return changed

    def _expect(self, serving: Serving, at_s: float) -> None:
        """As on a server, a request that finds no replica is reported at once."""
        if at_s * SECOND < self._tick_ns - 1:
            self._unserved.at(ceil(at_s * SECOND), self._report_first, serving)

    def _report_first(self, serving: Serving) -> None:
        self._first_requests += (Demand(serving.service.id, 1, 1),)
        self._post(DemandSeen("first requests", self._first_requests))
