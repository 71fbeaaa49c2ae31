"""How much of a node's free GPU time is expected to go unused, judged by past requests.

Work goes where it raises this least. Best fit looks only at the size of the hole that it leaves;
this also asks whether anyone will want a hole of that size, and has the cores to go with it.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import exp
from typing import NamedTuple

from tidelane.core.state.resources import accepts
from tidelane.model.shape import Shape
from tidelane.model.units import GIB, WHOLE_GPU

STEP_MILLI = 5
TYPICAL_CARD_MIB = 80 * GIB
OFFERS = 50
"""How many requests a part-used card gets to choose among before the fleet is full."""
MISFIT_WEIGHT = 0.2
SCARCE_MODEL_WEIGHT = 0.3
_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_PLENTY = 1e12


class RequestSize(NamedTuple):
    """The part of a shape that matters to packing."""

    gpus: int
    milli: int
    models: tuple[str, ...]
    cpu_milli: int
    memory_mib: int

    @classmethod
    def of(cls, shape: Shape) -> "RequestSize":
        milli = min(shape.share_of(TYPICAL_CARD_MIB)[0], WHOLE_GPU)
        return cls(shape.gpus, milli, shape.models, shape.cpu_milli, shape.memory_mib)

    @property
    def total_milli(self) -> int:
        return self.gpus * self.milli


class Waste:
    def __init__(self, asks: Mapping[RequestSize, float], gpus_by_model: Mapping[str, int]) -> None:
        volume = sum(count * ask.total_milli for ask, count in asks.items())
        self.demand = {ask: count * ask.total_milli / volume for ask, count in asks.items()}
        """Each kind of request's part of all GPU time asked for."""
        self.slivers = _slivers(asks)
        cores = self._feeds((a.cpu_milli / a.total_milli, part) for a, part in self.demand.items())
        memory = self._feeds((a.memory_mib / a.total_milli, p) for a, p in self.demand.items())
        self.feeds = list(zip(cores, memory, strict=True))
        """Milli-GPUs that a milli-core and a MiB can feed, from frugal requests to greedy ones."""
        self._gpus_by_model = gpus_by_model
        self._waste_models: dict[str, WasteModel] = {}

    def on(self, model: str) -> "WasteModel":
        if model not in self._waste_models:
            suited = {a: part for a, part in self.demand.items() if accepts(a.models, model)}
            self._waste_models[model] = WasteModel(self, suited, self._scarcity(suited))
        return self._waste_models[model]

    def _scarcity(self, suited: Mapping[RequestSize, float]) -> float:
        """Demand that is tied to a model, against that model's part of the fleet."""
        fleet, pressure = sum(self._gpus_by_model.values()), 0.0
        for ask, part in suited.items():
            supply = sum(n for m, n in self._gpus_by_model.items() if accepts(ask.models, m))
            if 0 < supply < fleet:
                pressure += part * fleet / supply
        return pressure

    @staticmethod
    def _feeds(ratios: Iterable[tuple[float, float]]) -> list[float]:
        """Quantiles are drawn halfway to the mean, because a node holds a mix of requests."""
        ordered = sorted(ratios) or [(0.0, 1.0)]
        mean = sum(ratio * part for ratio, part in ordered)
        below = list(accumulate(part for _, part in ordered))
        needs = [(ordered[bisect_right(below, q)][0] + mean) / 2 for q in _QUANTILES]
        return [1 / need if need else _PLENTY for need in needs]


class WasteModel:
    """Waste on nodes of one GPU model. It reads sums over cards, so a trial changes only a few."""

    def __init__(self, waste: Waste, suited: Mapping[RequestSize, float], scarcity: float) -> None:
        self._feeds, self._worth = waste.feeds, MISFIT_WEIGHT - SCARCE_MODEL_WEIGHT * scarcity
        sizes = [0.0] * (WHOLE_GPU + 1)
        for ask, part in suited.items():
            if ask.gpus == 1:
                sizes[ask.milli] += part
        singles = sum(sizes) or 1.0
        self.cards = [
            (waste.slivers[milli // STEP_MILLI] + milli % STEP_MILLI, milli * part / singles)
            for milli, part in enumerate(accumulate(sizes))
        ]
        """By a card's free share: what will stay unused, and what a one-GPU request could use."""
        self._by_count = [
            (gpus, *_by_cores({a: part for a, part in suited.items() if a.gpus == gpus}))
            for gpus in sorted({ask.gpus for ask in suited})
        ]

    def waste(
        self, free: int, slivers: float, usable: float, whole: int, cpu: int, memory: int
    ) -> float:
        rest, stranded = free - slivers, 0.0
        for per_core, per_mib in self._feeds:
            short = rest - min((cpu + 1) * per_core, (memory + 1) * per_mib)
            if short > 0:
                stranded += short
        wanted = 0.0
        for gpus, cores, parts in self._by_count:
            if gpus == 1:
                wanted += usable * parts[bisect_right(cores, cpu)]
            elif gpus <= whole:
                wanted += whole * WHOLE_GPU * parts[bisect_right(cores, cpu)]
        return slivers + stranded / len(_QUANTILES) + self._worth * free - MISFIT_WEIGHT * wanted


def _by_cores(demand: Mapping[RequestSize, float]) -> tuple[list[int], list[float]]:
    """Core counts in order, and the demand that asks for no more than each."""
    ordered = sorted((ask.cpu_milli, part) for ask, part in demand.items())
    return [cpu for cpu, _ in ordered], list(accumulate((p for _, p in ordered), initial=0.0))


def _slivers(asks: Mapping[RequestSize, float]) -> list[float]:
    """What will stay unused of each free share, if a card takes the best of the requests to come.

    Requests of each size arrive at random, and there is a chance that none that fits does.
    """
    steps, total = WHOLE_GPU // STEP_MILLI, sum(asks.values())
    counts: Counter[int] = Counter()
    for ask, count in asks.items():
        counts[max(round(ask.milli / STEP_MILLI), 1)] += round(count)
    absent = {size: exp(-OFFERS * count / total) for size, count in counts.items()}
    table = [0.0]
    for free in range(1, steps):
        expected, chance = 0.0, 1.0
        for left, none in sorted((table[free - s], p) for s, p in absent.items() if s <= free):
            expected += chance * (1 - none) * left
            chance *= none
        table.append(expected + chance * free * STEP_MILLI)
    return [*table, 0.0]
