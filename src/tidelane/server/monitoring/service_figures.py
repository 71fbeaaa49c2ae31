"""The figures on the pages of services."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tidelane.core.engine import Engine
from tidelane.core.queries import ready_replicas, replicas_now, rollout_view, scaling_of, status_of
from tidelane.model.records import Workload
from tidelane.model.units import SECOND
from tidelane.server.monitoring.history import with_gaps
from tidelane.server.monitoring.monitor import Monitor
from tidelane.server.monitoring.service_history import RINGS, ServiceWindow, first_token_s, key_of
from tidelane.store.service_history import ServicePeriod

LATE_SHARE_ALLOWED = 0.01
"""A service's `ttft` is an objective at p99."""

_SERIES: dict[str, Callable[[ServicePeriod], float | None]] = {
    "answered": lambda p: max(p.requests - p.failures, 0) / p.seconds,
    "failed": lambda p: p.failures / p.seconds,
    "input": lambda p: p.input_tokens / p.seconds,
    "output": lambda p: p.output_tokens / p.seconds,
    "p50": lambda p: first_token_s(p, 0.5),
    "p99": lambda p: first_token_s(p, 0.99),
    "awake": lambda p: p.awake / p.seconds,
    "asleep": lambda p: p.asleep / p.seconds,
    "load": lambda p: p.load / p.seconds,
}


@dataclass(frozen=True)
class ServiceFigures:
    id: str
    name: str
    owner: str
    state: str
    reason: str
    rollout: str
    # Now, in replicas:
    ready: int
    awake: int
    asleep: int
    needed: float
    # Over a span:
    requests: int
    failures: int
    requests_per_second: float
    input_tokens: int
    output_tokens: int
    p99_s: float | None
    objective_s: float | None
    late_share: float | None
    meets_objective: bool | None
    peak_gpus: float
    """In the last week."""
    reclaimed_gpu_hours: float
    reclaimed_value: float | None


class ServiceReport:
    """The fleet's reclaimed time is divided among services by how much of its peak each left."""

    def __init__(
        self, monitor: Monitor, engine: Engine, window: ServiceWindow, now_s: float
    ) -> None:
        self._history, self._engine = monitor.services, engine
        self._window, self._now_s = window, now_s
        self._tide = monitor.history.tide(window, now_s, "", ())
        self._peaks = self._history.peaks(now_s)
        occupied = self._history.sums("occupied", window, now_s)
        self._left = {
            key: max(self._peaks[key] * seconds - occupied[key], 0)
            for key, seconds in self._history.sums("seconds", window, now_s).items()
        }
        self._left_by_all = sum(self._left.values())

    def figures(self, service: Workload) -> ServiceFigures:
        state, key, objective_ns = self._engine.state, key_of(service), service.service.ttft
        total = self._history.total(key, self._window, self._now_s)
        scaling, timed = scaling_of(self._engine, service), sum(total.first_tokens.values())
        late_share = total.late / timed if timed and objective_ns else None
        share, value = self._left.get(key, 0) / (self._left_by_all or 1), self._tide.reclaimed_value
        condition, reason = status_of(state, service)
        return ServiceFigures(
            id=service.id,
            name=service.name,
            owner=service.owner,
            state=condition,
            reason=reason,
            rollout=rollout_view(state, service).state,
            ready=len(ready_replicas(state, service.id)),
            awake=scaling.awake,
            asleep=scaling.asleep,
            needed=replicas_now(state, service),
            requests=total.requests,
            failures=total.failures,
            requests_per_second=total.requests / (total.seconds or 1),
            input_tokens=total.input_tokens,
            output_tokens=total.output_tokens,
            p99_s=first_token_s(total, 0.99),
            objective_s=objective_ns and objective_ns / SECOND,
            late_share=late_share,
            meets_objective=None if late_share is None else late_share <= LATE_SHARE_ALLOWED,
            peak_gpus=self._peaks[key],
            reclaimed_gpu_hours=self._tide.reclaimed_gpu_hours * share,
            reclaimed_value=None if value is None else value * share,
        )

    def series(self, service: Workload) -> dict[str, Sequence[float | None]]:
        """Rates and means, with null where there is nothing to tell. `times` says when."""
        key, periods = key_of(service), self._history.within(self._window, self._now_s)
        own = {start_s: each[key] for start_s, each in periods.items() if key in each}
        times, points = with_gaps(own, RINGS[self._window].step_s, self._now_s)
        series = {name: [of(p) if p else None for p in points] for name, of in _SERIES.items()}
        return {"times": times, **series}
