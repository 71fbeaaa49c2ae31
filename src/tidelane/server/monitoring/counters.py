"""Counts since the server started: hand-overs, waits, requests and GPU time."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tidelane.core.queries import ClusterState
from tidelane.model.changes import EventReason, TimelineEvent
from tidelane.model.events import DemandSeen
from tidelane.model.overview import RUNGS, HandOver
from tidelane.model.records import Workload
from tidelane.model.units import SECOND
from tidelane.store.history import Period

HANDOVER_BOUNDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    300,
)
LATENCY_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
FIRST_TOKEN_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 30, 120)
TOKEN_GAP_BOUNDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
WAIT_BOUNDS = (0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 86_400, 7 * 86_400)
STEP_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

LATEST_HANDOVERS = 20
LATEST_LATENCIES = 200
ONE_SPELL_S = 60
_RUNG_OF = {
    EventReason.PAUSED: "pause",
    EventReason.OFFLOADED: "offload",
    EventReason.EVICTED: "evict",
}


class Distribution:
    """A histogram that takes weights, since nodes and gateways report many events as one."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0.0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: float = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times

    def observe_sample(self, sample_us: Sequence[int], population: int) -> None:
        for value_us in sample_us:
            self.observe(value_us / 1e6, max(population / len(sample_us), 1))

    def add(self, other: "Distribution") -> None:
        self.counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        self.sum += other.sum


@dataclass
class TrafficCounters:
    requests: int = 0
    failures: int = 0
    latency: Distribution = field(default_factory=lambda: Distribution(LATENCY_BOUNDS))
    first_token: Distribution = field(default_factory=lambda: Distribution(FIRST_TOKEN_BOUNDS))
    token_gap: Distribution = field(default_factory=lambda: Distribution(TOKEN_GAP_BOUNDS))
    latest_us: deque[int] = field(default_factory=lambda: deque(maxlen=LATEST_LATENCIES))
    per_second: float = 0
    counted: int = 0
    """The requests that `per_second` has taken in."""


class Counters:
    def __init__(self, earlier: Iterable[HandOver] = ()) -> None:
        self.steps = Distribution(STEP_BOUNDS)
        self.handovers = {rung: Distribution(HANDOVER_BOUNDS) for rung in RUNGS}
        self.waits: dict[str, Distribution] = defaultdict(lambda: Distribution(WAIT_BOUNDS))
        """From submission to the first start, by queue."""
        self.traffic: dict[str, TrafficCounters] = defaultdict(TrafficCounters)
        """By the id of the service."""
        self.latest = {(each.workload, each.rung): each for each in earlier}
        self.total = Period()
        self.busy_s = self.kept_training_s = 0.0
        self._open = Period()

    def count(self, state: ClusterState, event: TimelineEvent) -> None:
        job = state.workloads.get(event.workload)
        if job is None or job.is_service:
            return
        self._open.lost += event.lost_gpu_ns / SECOND
        if event.event is EventReason.STARTED and not job.attempt:
            self.waits[job.spec.queue].observe((event.time_ns - job.submitted_ns) / SECOND)
        elif (rung := _RUNG_OF.get(event.event)) and not job.held:
            took_s, lost_s = event.took_ns / SECOND, event.lost_gpu_ns / SECOND
            self.hand_over(event.time_ns / SECOND, rung, job, event.reason, 1, took_s, lost_s)

    def hand_over(
        self,
        now_s: float,
        rung: str,
        job: Workload,
        reason: str,
        count: int,
        took_s: float,
        lost_s: float = 0,
    ) -> None:
        self.handovers[rung].observe(took_s / count, count)
        self._open.add(Period(**{rung: count, f"{rung}_s": took_s}))  # type: ignore[arg-type]
        last = self.latest.pop((job.id, rung), None)
        if last and now_s - last.time < ONE_SPELL_S:
            took_s += last.count * last.mean_seconds
            count, lost_s = count + last.count, lost_s + last.lost_gpu_seconds
        told = HandOver(now_s, rung, job.id, job.name, reason, count, took_s / count, lost_s)
        self.latest[job.id, rung] = told
        if len(self.latest) > LATEST_HANDOVERS:
            del self.latest[next(iter(self.latest))]

    def demand(self, seen: DemandSeen) -> None:
        for demand in seen.demands:
            traffic = self.traffic[demand.service]
            traffic.requests += demand.requests
            traffic.failures += demand.failures
            self._open.requests += demand.requests
            self._open.failures += demand.failures
            traffic.latest_us += demand.latencies_us
            traffic.latency.observe_sample(demand.latencies_us, demand.requests)
            traffic.first_token.observe_sample(demand.first_token_us, demand.first_tokens)
            traffic.token_gap.observe_sample(demand.token_gap_us, demand.token_gaps)

    def close(self, state: ClusterState, sample: Period, busy_s: float) -> None:
        """Add to a sample what was counted since the last, and the sample to the totals."""
        sample.add(self._open)
        self._open = Period()
        self.total.add(sample)
        self.busy_s += busy_s
        # A counter cannot fall, so lost work is paid off from the training that follows.
        self.kept_training_s = max(self.kept_training_s, self.total.training - self.total.lost)
        for service, traffic in list(self.traffic.items()):
            traffic.per_second = (traffic.requests - traffic.counted) / sample.seconds
            traffic.counted = traffic.requests
            if service not in state.services:
                del self.traffic[service]
