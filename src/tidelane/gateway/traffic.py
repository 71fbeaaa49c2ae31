"""Counting one service's requests and timing its answers, for the next report to the server."""

from time import monotonic

from tidelane.gateway.latency import Reservoir
from tidelane.model.reports import Demand, ReplicaTraffic


class TrafficMeter:
    def __init__(self) -> None:
        self.load = 0
        """Requests in flight or waiting."""
        self._peak = self.reported_peak = 0
        self._changed_s = monotonic()
        self._begin_period()

    def shift_load(self, by: int) -> None:
        now_s = monotonic()
        self._load_seconds += self.load * (now_s - self._changed_s)
        self._changed_s = now_s
        self.load += by
        self._peak = max(self._peak, self.load)

    def take_demand(
        self, service: str, slots_per_request: float, replicas: tuple[ReplicaTraffic, ...]
    ) -> Demand:
        self.shift_load(0)
        demand = Demand(
            service,
            peak=self._peak,
            mean=self._load_seconds / max(self._changed_s - self._period_began_s, 1e-9),
            requests=self.requests,
            failures=self.failures,
            latencies_us=tuple(self.heads.sample_us),
            first_tokens=self.first_tokens.count,
            first_token_us=tuple(self.first_tokens.sample_us),
            token_gaps=self.token_gaps.count,
            token_gap_us=tuple(self.token_gaps.sample_us),
            slots_per_request=slots_per_request,
            replicas=replicas,
        )
        self.reported_peak = self._peak
        self._begin_period()
        return demand

    def _begin_period(self) -> None:
        self.requests = self.failures = 0
        self.heads, self.first_tokens, self.token_gaps = Reservoir(), Reservoir(), Reservoir()
        self._peak = self.load
        self._load_seconds: float = 0.0
        self._period_began_s: float = self._changed_s
