"""A service's demand, and the replicas that are there to meet it."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable

import numpy as np

from tidelane.model.records import Workload
from tidelane.model.specs.simulation import Costs, ServiceSimulation
from tidelane.model.specs.workloads import ServiceSpec
from tidelane.model.units import SECOND
from tidelane.sim.agents import Task
from tidelane.sim.arrival_noise import ArrivalNoise
from tidelane.sim.clock import Clock
from tidelane.sim.scenario import Traffic
from tidelane.sim.tally import Floats, Tally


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
        self.noise = (
            ArrivalNoise(facts.request, costs.pause, service.number) if facts.request else None
        )
        self.gpus_each = 0.0
        self.observe: Callable[[int, float], None] = lambda *_: None
        """Is given each sample of its requests in hand."""
        self.ready = Tally()
        self._clock = clock
        self._working: Counter[int] = Counter()
        """How many members of each replica work, by its number."""
        self._ready: list[int] = []
        """The replicas whose members all work, in the order in which the gateway fills them."""

    def launched(self, task: Task) -> None:
        self.gpus_each = task.gpus * task.allocation.size

    def works(self, task: Task) -> None:
        rank = task.allocation.rank
        self._working[rank] += 1
        if self._working[rank] == task.allocation.size:
            insort(self._ready, rank)
            self.ready.shift(self._clock.now, 1)

    def rests(self, task: Task) -> None:
        rank = task.allocation.rank
        if self._working[rank] == task.allocation.size:
            self._ready.remove(rank)
            self.ready.shift(self._clock.now, -1)
        self._working[rank] -= 1

    def exited(self, task: Task) -> None:
        pass

    def busy(self, replica: Task, demand: float) -> float:
        """The part of the time that a replica keeps a job on its GPUs from running."""
        ahead = bisect_left(self._ready, replica.allocation.rank)
        load = min(max(demand - ahead, 0), 1) if replica.working else 0
        return 1 - (1 - load) * self.noise.usable(load * self.concurrency) if self.noise else load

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

        return between_edges((demand[:-1] + demand[1:]) / 2), between_edges(short)
