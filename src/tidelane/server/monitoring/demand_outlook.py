"""What the services need, now and for the next six hours."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tidelane.core.queries import ClusterState, replicas_now
from tidelane.forecast.forecaster import PER_DAY, STEP_NS, Forecaster
from tidelane.forecast.seasonal import Seasons
from tidelane.model.records import Workload
from tidelane.model.units import SECOND, WHOLE_GPU

STEPS = (1, 2, 4, 7, 13, 19, 25, 37, 49, 61, 73)
"""In the forecast's slots of five minutes. The first is the present one."""


class Expectation(NamedTuple):
    made_from: tuple[int, int]
    """The slot, and how much history there was."""
    replicas: list[float]
    """The peak of each step's slot."""
    error: float | None
    """What was predicted for the last slot, less its true peak."""


class ForecastPoint(NamedTuple):
    time_s: float
    gpus: float


class DemandOutlook:
    def __init__(self, forecaster_of: Callable[[Workload], Forecaster]) -> None:
        self._forecaster_of = forecaster_of
        self.by_service: dict[str, Expectation] = {}

    def renew(self, state: ClusterState, now_ns: int) -> Iterator[None]:
        """Yields wherever it may be interrupted."""
        for ended in self.by_service.keys() - state.services.keys():
            del self.by_service[ended]
        for service in [state.workloads[id_] for id_ in state.services]:
            peaks = self._forecaster_of(service).peaks.before(now_ns) / service.service.concurrency
            made_from, last = (now_ns // STEP_NS, len(peaks)), self.by_service.get(service.id)
            yield
            if (last and last.made_from == made_from) or np.isnan(peaks[:-1]).all():
                continue
            error = Seasons(peaks[:-1], PER_DAY).predict(1).expected - float(peaks[-1])
            yield
            seasons, replicas = Seasons(peaks, PER_DAY), []
            for steps in STEPS:
                yield
                replicas.append(seasons.predict(steps).expected)
            known = None if np.isnan(error) else error
            self.by_service[service.id] = Expectation(made_from, replicas, known)

    def ahead(self, state: ClusterState, now_ns: int) -> list[ForecastPoint]:
        """A service that has no forecast yet counts with its present demand."""
        if not self.by_service:
            return []
        gpus = np.zeros(len(STEPS))
        for service in (state.workloads[id_] for id_ in state.services):
            expected = self.by_service.get(service.id)
            replicas = expected.replicas if expected else replicas_now(state, service)
            gpus += np.multiply(replicas, _gpus_each(service))
        times_s = ((now_ns // STEP_NS + steps - 0.5) * STEP_NS / SECOND for steps in STEPS)
        return list(map(ForecastPoint, times_s, gpus.round(2).tolist()))


def demand_gpus(state: ClusterState) -> float:
    services = (state.workloads[id_] for id_ in state.services)
    return sum(replicas_now(state, service) * _gpus_each(service) for service in services)


def _gpus_each(service: Workload) -> float:
    shape = service.shape
    return service.spec.nodes.min * shape.gpus * (shape.milli or WHOLE_GPU) / WHOLE_GPU
