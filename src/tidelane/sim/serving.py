"""A service's demand, and the replicas that are there to meet it."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable

import numpy as np

from tidelane.model.records import Workload
from tidelane.model.specs.simulation import Costs, ServiceSimulation
from tidelane.model.specs.workloads import ServiceSpec
from tidelane.model.units import NEVER, SECOND
from tidelane.sim.agents import Task
from tidelane.sim.clock import Clock
from tidelane.sim.requests import Requests
from tidelane.sim.scenario import Traffic
from tidelane.sim.tally import Floats, Tally

ROUNDING_SAMPLES = 100_000


def demand_curve(
    spec: ServiceSpec, traffic: Traffic | None, until_ns: int | None
) -> tuple[Floats, Floats]:
    """Seconds and replicas' worth of demand. After its last point it stays level."""
    if traffic is None:
        return np.zeros(1), np.zeros(1)
    times_s, values = np.array(traffic.series.times_s), np.array(traffic.series.values)
    if until_ns is not None and (end_s := until_ns / SECOND) < times_s[-1]:
        within_s = np.append(times_s[times_s < end_s], end_s)
        times_s, values = within_s, np.interp(within_s, times_s, values)
    if traffic.peak_replicas is None:
        return times_s, values / spec.concurrency
    return times_s, values / (values.max() or 1) * traffic.peak_replicas


class Serving:
    step_ns = 0

    def __init__(
        self,
        clock: Clock,
        service: Workload,
        facts: ServiceSimulation,
        costs: Costs,
        curve: tuple[Floats, Floats],
    ) -> None:
        self.start_ns, self.wake_ns, self.state_mib = facts.start, costs.wake, facts.state
        self.offload: str = service.spec.offload
        self.service, self.concurrency = service, service.service.concurrency
        self.times_s, self.demand = curve
        self.level = 0.0
        """Its demand in the middle of this tick, in replicas."""
        self.requests = (
            Requests(service.service, curve, facts.request, service.number, clock.now / SECOND)
            if facts.request
            else None
        )
        self.beside_jobs: list[int] = []
        """The numbers of the ready replicas that share a card with a job, in order."""
        self.limits: dict[int, float] = {}
        """By number, the most load that a replica can take beside the others on its card."""
        self.blocked = 0.0
        """The replicas' worth of slots that those limits fill with slowed requests."""
        self.first_ready_ns = NEVER
        self.gpus_each = 0.0
        self.observe: Callable[[int, float], None] = lambda *_: None
        """Is given each sample of its requests in hand."""
        self.ready = Tally()
        self._crowded_out = Tally()
        """Demand that had a ready replica, but no time on its card."""
        self._clock, self._pause_ns = clock, costs.pause
        self._working: Counter[int] = Counter()
        """How many members of each replica work, by its number."""
        self._ready: list[int] = []
        """The replicas whose members all work, in order."""

    def launched(self, task: Task) -> None:
        self.gpus_each = task.gpus * task.allocation.size

    def works(self, task: Task) -> None:
        rank = task.allocation.rank
        self._working[rank] += 1
        if self._working[rank] == task.allocation.size:
            insort(self._ready, rank)
            self.first_ready_ns = min(self.first_ready_ns, self._clock.now)
            self._count_ready()

    def rests(self, task: Task) -> None:
        rank = task.allocation.rank
        if self._working[rank] == task.allocation.size:
            self._ready.remove(rank)
            self._count_ready()
        self._working[rank] -= 1

    def exited(self, task: Task) -> None:
        pass

    def rest_of_step_ns(self) -> int:
        return 0

    def is_ready(self, rank: int) -> bool:
        return rank in self._ready

    def load(self, rank: int) -> float:
        """The part of a replica that is busy.

        A gateway spreads requests over the replicas with no job beside them. It then fills the
        others one by one, since a single request pauses a job.
        """
        beside, limits = self.beside_jobs, self.limits
        if not (beside or limits):
            return min(self.level / (len(self._ready) or 1), 1.0)
        if rank not in beside:
            return min(self._even_load(), limits.get(rank, 1.0))
        left = self.level - self._ahead_of(rank)
        left += sum(1 - most for r, most in limits.items() if r < rank or r not in beside)
        return min(max(left, 0.0), limits.get(rank, 1.0))

    def is_needed(self, rank: int) -> bool:
        """Whether it is among the fewest replicas that would meet the demand."""
        return self._ahead_of(rank) < self.level

    def follow_limits(self) -> None:
        ready, level, even = len(self._ready), self.level, self._even_load()
        room = ready - sum(1 - most for most in self.limits.values())
        self._crowded_out.set(self._clock.now, min(level, ready) - min(level, room))
        self.blocked = sum(max(even - most, 0) for most in self.limits.values())
        if self.requests:
            self.requests.advance(self._clock.now / SECOND)
            self.requests.slowdown = 1 + self.blocked / level if level else 1.0

    def chance_of_quiet(self, load: float) -> float:
        assert self.requests
        return self.requests.chance_of_quiet(load * self.concurrency, self._pause_ns)

    def rounding(self, window_s: Floats) -> float:
        """Replica-seconds left idle in the replicas that had some load, as if each had a card."""
        from_s, to_s = window_s
        edges_s = np.linspace(from_s, to_s, ROUNDING_SAMPLES + 1)
        times_s = (edges_s[:-1] + edges_s[1:]) / 2
        steps_s, levels = self.ready.levels()
        ready = levels[np.searchsorted(steps_s, times_s, side="right") - 1]
        served = np.minimum(np.interp(times_s, self.times_s, self.demand), ready)
        return float((np.ceil(served - 1e-9) - served).mean() * (to_s - from_s))

    def sums(self, edges_s: Floats) -> tuple[Floats, Floats]:
        """Replica-seconds of demand between each edge and the next, and those left unserved."""
        steps_s, levels = self.ready.levels()
        born_s = self.service.submitted_ns / SECOND
        times_s = np.unique(np.concatenate((edges_s, steps_s, self.times_s, [born_s])))
        demand = np.interp(times_s, self.times_s, self.demand)
        ready = levels[np.searchsorted(steps_s, times_s[:-1], side="right") - 1]
        seconds = np.diff(times_s) * (times_s[:-1] >= born_s)
        # Between two times demand is a line and supply is level, so the areas are exact.
        high = np.maximum(demand[:-1], demand[1:]) - ready
        low = np.minimum(demand[:-1], demand[1:]) - ready
        crossing = np.maximum(high, 0) ** 2 / np.maximum(2 * (high - low), 1e-12)
        short = np.where(low >= 0, (high + low) / 2, crossing)

        def between_edges(heights: Floats) -> Floats:
            totals = np.concatenate(([0], np.cumsum(heights * seconds)))
            return np.diff(totals[np.searchsorted(times_s, edges_s)])

        wanted = between_edges((demand[:-1] + demand[1:]) / 2)
        return wanted, np.minimum(between_edges(short) + self._crowded_out.sums(edges_s), wanted)

    def _even_load(self) -> float:
        """That of each replica with no job beside it and no limit."""
        limits = [most for rank, most in self.limits.items() if rank not in self.beside_jobs]
        others = len(self._ready) - len(self.beside_jobs) - len(limits)
        return min((self.level - sum(limits)) / others, 1.0) if others > 0 else 1.0

    def _ahead_of(self, rank: int) -> int:
        place, beside = bisect_left(self._ready, rank), self.beside_jobs
        if not beside:
            return place
        among = bisect_left(beside, rank)
        return len(self._ready) - len(beside) + among if rank in beside else place - among

    def _count_ready(self) -> None:
        self.ready.set(self._clock.now, len(self._ready))
        if self.requests:
            self.requests.set_slots(self._clock.now / SECOND, len(self._ready) * self.concurrency)
