"""A simulated timeline as SVG paths. The report has no script, so that it can be mailed."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import floor, log10

import numpy as np
from numpy.typing import NDArray

from tidelane.model.units import SECOND, format_duration
from tidelane.sim.results import Timeline

SIDE = 1000
MAX_POINTS = 504
_TIME_STEPS_S = (1, 10, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86_400, 7 * 86_400, 30 * 86_400)

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Plot:
    bands: dict[str, str]
    """Closed paths, bottom first."""
    demand: str
    levels: list[tuple[float, str]]
    """Ticks, as percent from the top."""
    times: list[tuple[float, str]]
    """Ticks, as percent from the left."""


def plot(timeline: Timeline, seconds: float, top_gpus: float) -> Plot:
    def points(gpus: Floats) -> list[str]:
        xs, ys = np.linspace(0, SIDE, len(gpus)), SIDE * (1 - np.minimum(gpus / top_gpus, 1))
        return [f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True)]

    capacity, allocated = _thinned(timeline.capacity), _thinned(timeline.allocated)
    serving = _thinned(timeline.serving)
    training = serving + _thinned(timeline.training)
    lost = training + _thinned(timeline.lost)
    held = np.maximum(lost, allocated)
    tops = {"serving": serving, "training": training, "lost": lost, "held": held}
    bands, below = {}, points(np.zeros(2))
    for name, top in (tops | {"idle": np.maximum(held, capacity)}).items():
        above = points(top)
        bands[name], below = f"M{' '.join(above + below[::-1])}Z", above

    scale = 10 ** floor(log10(max(top_gpus / 4, 1)))
    level_step = next(n * scale for n in (1, 2, 5, 10) if top_gpus / (n * scale) <= 5.5)
    time_step = next((s for s in _TIME_STEPS_S if seconds / s <= 12), int(seconds // 8))
    return Plot(
        bands,
        f"M{' '.join(points(_thinned(timeline.demand)))}",
        [(100 - 100 * n / top_gpus, f"{n:,}") for n in range(0, int(top_gpus) + 1, level_step)],
        [
            (100 * s / (seconds or 1), format_duration(s * SECOND) if s else "0")
            for s in range(0, int(seconds) + 1, time_step)
        ],
    )


def _thinned(values: Iterable[float]) -> Floats:
    series = np.fromiter(values, float)
    return np.array([part.mean() for part in np.array_split(series, min(len(series), MAX_POINTS))])
