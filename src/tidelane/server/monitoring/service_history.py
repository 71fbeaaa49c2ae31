"""Each service's traffic, latency and replicas, over the last five minutes to the last week."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from math import log
from typing import Literal

from sqlalchemy import Engine as Database

from tidelane.core.engine import Engine
from tidelane.core.queries import ClusterState, scaling_of
from tidelane.model.events import DemandSeen
from tidelane.model.records import Workload
from tidelane.server.monitoring.history import Ring
from tidelane.server.monitoring.idle_time import ServiceUse
from tidelane.store.service_history import (
    ServicePeriod,
    Services,
    load_service_periods,
    save_service_periods,
)

ServiceWindow = Literal["5m", "1h", "24h", "7d"]
RINGS: dict[ServiceWindow, Ring] = {
    "5m": Ring(5, 60),
    "1h": Ring(60, 60),
    "24h": Ring(900, 96),
    "7d": Ring(7200, 84),
}
BUCKET_RATIO = 1.1
"""So a percentile is within 5% of the true one. Buckets are stored, so this cannot change."""


def key_of(service: Workload) -> str:
    return f"{service.owner}/{service.name}"


def first_token_s(period: ServicePeriod, quantile: float) -> float | None:
    above = sum(period.first_tokens.values()) * (1 - quantile)
    for bucket in sorted(period.first_tokens, reverse=True):
        if (above := above - period.first_tokens[bucket]) < -1e-6:
            return BUCKET_RATIO**bucket / 1e6
    return None


class ServiceHistory:
    def __init__(self, database: Database, tokens: Counter[tuple[str, str, str]]) -> None:
        """`tokens` has running totals, by service, model, and "input" or "output"."""
        self._database, self._tokens = database, tokens
        self._periods = {w: load_service_periods(database, r.step_s) for w, r in RINGS.items()}
        self._open: Services = defaultdict(ServicePeriod)
        self._counted_tokens = tokens.copy()
        self._unsaved_since_s: float | None = None

    def note(self, state: ClusterState, seen: DemandSeen) -> None:
        for demand in seen.demands:
            if (demand.requests or demand.first_tokens) and demand.service in state.services:
                service = state.workloads[demand.service]
                period, objective_ns = self._open[key_of(service)], service.service.ttft
                period.requests += demand.requests
                period.failures += demand.failures
                for took_us in demand.first_token_us:
                    weight = max(demand.first_tokens / len(demand.first_token_us), 1)
                    bucket = round(log(max(took_us, 1), BUCKET_RATIO))
                    period.first_tokens[bucket] = period.first_tokens.get(bucket, 0) + weight
                    period.late += weight if objective_ns and took_us * 1000 > objective_ns else 0

    def add(
        self, engine: Engine, now_s: float, seconds: float, uses: Mapping[str, ServiceUse]
    ) -> Iterator[None]:
        """Close a sample. Yields wherever it may be interrupted."""
        self._count_tokens()
        samples, self._open = self._open, defaultdict(ServicePeriod)
        latest = [self._period_at(window, now_s) for window in RINGS] if uses else []
        for id_, use in uses.items():
            if service := engine.state.workloads.get(id_):
                sample, scaling = samples[key_of(service)], scaling_of(engine, service)
                sample.seconds, sample.peak = seconds, use.ready
                sample.awake, sample.asleep = scaling.awake * seconds, scaling.asleep * seconds
                for name in ("load", "occupied", "rounding", "headroom"):
                    setattr(sample, name, getattr(use, name) * seconds)
                for services in latest:
                    services.setdefault(key_of(service), ServicePeriod()).add(sample)
                self._unsaved_since_s = min(self._unsaved_since_s or now_s, now_s)
                yield

    def save(self) -> None:
        if (since_s := self._unsaved_since_s) is not None:
            tails = [
                (step_s, min(periods), {s: p for s, p in periods.items() if s + step_s > since_s})
                for (step_s, _), periods in zip(RINGS.values(), self._periods.values(), strict=True)
            ]
            save_service_periods(self._database, tails)
            self._unsaved_since_s = None

    def within(self, window: ServiceWindow, now_s: float) -> dict[int, Services]:
        """By their start, oldest first."""
        from_s = now_s - RINGS[window].span_s
        return {
            start_s: each for start_s, each in self._periods[window].items() if start_s > from_s
        }

    def total(self, key: str, window: ServiceWindow, now_s: float) -> ServicePeriod:
        total = ServicePeriod()
        for services in self.within(window, now_s).values():
            if key in services:
                total.add(services[key])
        return total

    def sums(self, field: str, window: ServiceWindow, now_s: float) -> dict[str, float]:
        """One field's total for every service."""
        sums: dict[str, float] = defaultdict(float)
        for services in self.within(window, now_s).values():
            for key, period in services.items():
                sums[key] += getattr(period, field)
        return sums

    def peaks(self, now_s: float) -> dict[str, float]:
        """The most GPUs that each service's ready replicas have held in the last week."""
        peaks: dict[str, float] = defaultdict(float)
        for services in self.within("7d", now_s).values():
            for key, period in services.items():
                peaks[key] = max(peaks[key], period.peak)
        return peaks

    def _period_at(self, window: ServiceWindow, now_s: float) -> Services:
        """After the clock is set back, samples go into the last period until it catches up."""
        (step_s, length), periods = RINGS[window], self._periods[window]
        start_s = max(int(now_s) // step_s * step_s, next(reversed(periods), 0))
        if start_s not in periods and len(periods) >= length:
            del periods[next(iter(periods))]
        return periods.setdefault(start_s, {})

    def _count_tokens(self) -> None:
        for (key, _, direction), count in (self._tokens - self._counted_tokens).items():
            self._open[key].add(ServicePeriod(**{f"{direction}_tokens": count}))  # type: ignore[arg-type]
        self._counted_tokens = self._tokens.copy()
