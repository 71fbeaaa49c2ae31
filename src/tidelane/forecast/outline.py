"""A forecast as people look at it: the day behind, the day ahead and the track record."""

from typing import NamedTuple

import numpy as np

from tidelane.forecast.backtest import backtest
from tidelane.forecast.forecaster import PER_DAY, STEP_NS
from tidelane.forecast.seasonal import Seasons
from tidelane.forecast.track import Floats
from tidelane.model.forecasts import Point, TrackRecord
from tidelane.model.units import SECOND

STEPS_SHOWN = (1, 2, 4, 7, *range(13, PER_DAY, 12))
PREDICTIONS_CHECKED = 60


class Outline(NamedTuple):
    following: bool
    history: list[tuple[float, float]]
    prediction: list[Point]
    track_record: TrackRecord | None


def outline(peaks: Floats, now_ns: int) -> Outline:
    """`peaks` is in replicas, and ends with the last slot that is over."""
    if not len(peaks):
        return Outline(False, [], [], None)

    def time_s(steps: int) -> float:
        return (now_ns // STEP_NS - 1 + steps) * STEP_NS / SECOND

    seasons, day = Seasons(peaks, PER_DAY), peaks[-PER_DAY:].round(3).tolist()
    history = [(time_s(n), v) for n, v in enumerate(day, 1 - len(day)) if not np.isnan(v)]
    prediction = []
    for steps in STEPS_SHOWN:
        expected = seasons.predict(steps).expected
        upper = max(seasons.upper(steps), expected)
        prediction.append(Point(time_s(steps), round(expected, 3), round(upper, 3)))
    record = backtest(peaks[-9 * PER_DAY :], PER_DAY, PREDICTIONS_CHECKED)
    return Outline(seasons.predict(1).following, history, prediction, record)
