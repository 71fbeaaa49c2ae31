"""Building Prometheus's metric families, with a bound on the labels that users name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from tidelane.server.monitoring.counters import Distribution

PREFIX = "tidelane_"
MAX_VALUES = 100
OTHER = "(other)"
"""No name can have brackets, so this stands for no real queue or service."""
_NAMED_BY_USERS = frozenset(
    {"queue", "service", "pool", "model", "served_model", "budget", "resource"}
)

Labels = Sequence[str]
Samples = Iterable[tuple[Labels, float]]


class Families:
    """A value keeps its own series for as long as the server runs, so no counter jumps."""

    def __init__(self) -> None:
        self._admitted: dict[str, set[str]] = defaultdict(set)

    def gauge(self, name: str, help_: str, labels: Labels, samples: Samples) -> Metric:
        family = GaugeMetricFamily(PREFIX + name, help_, labels=labels)
        for values, value in self._summed(labels, samples).items():
            family.add_metric(values, value)
        return family

    def worst(self, name: str, help_: str, labels: Labels, samples: Samples) -> Metric:
        """A gauge of what does not add up: series that are merged give their largest."""
        ascending = sorted(((self._bound(labels, v), n) for v, n in samples), key=lambda s: s[1])
        return self.gauge(name, help_, labels, dict(ascending).items())

    def single(self, name: str, help_: str, value: float) -> Metric:
        return self.gauge(name, help_, (), [((), value)])

    def counter(self, name: str, help_: str, labels: Labels, samples: Samples) -> Metric:
        family = CounterMetricFamily(PREFIX + name, help_, labels=labels)
        for values, value in self._summed(labels, samples).items():
            family.add_metric(values, value)
        return family

    def total(self, name: str, help_: str, value: float) -> Metric:
        return self.counter(name, help_, (), [((), value)])

    def histogram(
        self, name: str, help_: str, labels: Labels, samples: Iterable[tuple[Labels, Distribution]]
    ) -> Metric:
        merged: dict[tuple[str, ...], Distribution] = {}
        for values, one in samples:
            merged.setdefault(self._bound(labels, values), Distribution(one.bounds)).add(one)
        family = HistogramMetricFamily(PREFIX + name, help_, labels=labels)
        for values, all_ in merged.items():
            bounds = [*map(floatToGoString, all_.bounds), "+Inf"]
            counts = map(round, accumulate(all_.counts))
            family.add_metric(values, list(zip(bounds, counts, strict=True)), all_.sum)
        return family

    def _summed(self, labels: Labels, samples: Samples) -> dict[tuple[str, ...], float]:
        sums: dict[tuple[str, ...], float] = defaultdict(float)
        for values, value in samples:
            sums[self._bound(labels, values)] += value
        return sums

    def _bound(self, labels: Labels, values: Labels) -> tuple[str, ...]:
        return tuple(self._admit(*pair) for pair in zip(labels, values, strict=True))

    def _admit(self, label: str, value: str) -> str:
        if label in _NAMED_BY_USERS and value not in (admitted := self._admitted[label]):
            if len(admitted) >= MAX_VALUES:
                return OTHER
            admitted.add(value)
        return value
