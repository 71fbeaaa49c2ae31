"""Each service's demand, as gateways and metrics report it."""

from collections import deque
from collections.abc import Iterable
from math import exp
from typing import NamedTuple

from tidelane.core.state.store import StateStore
from tidelane.model.forecasts import SAMPLE_NS
from tidelane.model.reports import Demand
from tidelane.model.units import MINUTE

SMOOTHING_NS = MINUTE


class _Average(NamedTuple):
    at_ns: int
    value: float
    heading: float
    """The mean that has been reported since."""

    def at(self, now_ns: int) -> float:
        weight = exp((self.at_ns - now_ns) / SMOOTHING_NS)
        return self.heading + (self.value - self.heading) * weight


class DemandTracker:
    def __init__(self, state: StateStore) -> None:
        self._state = state
        self.by_source: dict[str, dict[str, tuple[float, float]]] = {}
        """Each service's peak and mean."""
        self.changed: dict[str, None] = {}
        """Services whose peak the replica autoscaler has yet to take in."""
        self._recent: dict[str, deque[tuple[int, float]]] = {}
        """A service's latest totals, and the time from which each held."""
        self._averages: dict[str, _Average] = {}

    def requests(self, service: str) -> float:
        return recent[-1][1] if (recent := self._recent.get(service)) else 0

    def average(self, service: str) -> float:
        """The requests in hand over about the last minute."""
        return average.at(self._state.now) if (average := self._averages.get(service)) else 0

    def rise(self, service: str) -> float:
        """By how much it is higher than one sample ago."""
        recent = self._recent.get(service)
        while recent and len(recent) > 1 and recent[1][0] <= self._state.now - SAMPLE_NS:
            recent.popleft()
        return max(recent[-1][1] - recent[0][1], 0) if recent else 0

    def report(self, source: str, demands: Iterable[Demand]) -> None:
        before = self.by_source.pop(source, {})
        after = {d.service: (d.slots, d.mean * d.slots_per_request) for d in demands}
        if after:
            self.by_source[source] = after
        for service in before | after:
            if service not in self._recent or before.get(service) != after.get(service):
                self._add_up(service)

    def forget(self, service: str) -> None:
        self._recent.pop(service, None)
        self._averages.pop(service, None)

    def _add_up(self, service: str) -> None:
        now_ns, peak, mean = self._state.now, 0.0, 0.0
        if not (workload := self._state.workloads.get(service)) or workload.outcome:
            return
        for reports in self.by_source.values():
            if report := reports.get(service):
                peak, mean = peak + report[0], mean + report[1]
        average = self._averages.get(service)
        self._averages[service] = _Average(now_ns, average.at(now_ns) if average else mean, mean)
        if not (recent := self._recent.get(service)):
            recent = self._recent[service] = deque()
        if not recent or recent[-1][1] != peak:
            recent.append((now_ns, peak))
            self.changed[service] = None
