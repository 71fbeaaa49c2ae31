"""Each service's demand, as gateways and metrics report it."""

from collections import deque

from tidelane.core.state.store import StateStore
from tidelane.model.forecasts import SAMPLE_NS


class DemandTracker:
    def __init__(self, state: StateStore) -> None:
        self._state = state
        self.by_source: dict[str, dict[str, float]] = {}
        self._recent: dict[str, deque[tuple[int, float]]] = {}
        """A service's latest totals, and the time from which each held."""

    def requests(self, service: str) -> float:
        return recent[-1][1] if (recent := self._recent.get(service)) else 0

    def rise(self, service: str) -> float:
        """By how much it is higher than one sample ago."""
        recent = self._recent.get(service)
        while recent and len(recent) > 1 and recent[1][0] <= self._state.now - SAMPLE_NS:
            recent.popleft()
        return max(recent[-1][1] - recent[0][1], 0) if recent else 0

    def report(self, source: str, peaks: dict[str, float]) -> None:
        concerned = self.by_source.pop(source, {}) | peaks
        if peaks:
            self.by_source[source] = peaks
        for service in concerned:
            if (workload := self._state.workloads.get(service)) and not workload.outcome:
                total = sum([each.get(service, 0) for each in self.by_source.values()])
                self._recent.setdefault(service, deque()).append((self._state.now, total))

    def forget(self, service: str) -> None:
        self._recent.pop(service, None)
