"""How well the forecast would have done, beside two rules of thumb with the same calibration."""

import numpy as np

from tidelane.forecast.seasonal import UPPER, Seasons, calibrated
from tidelane.forecast.track import Floats
from tidelane.model.forecasts import TrackRecord


def backtest(
    values: Floats, per_day: int, max_predictions: int, steps: int = 1, quantile: float = UPPER
) -> TrackRecord | None:
    """At most so many predictions, evenly spread from the second day on."""
    roots = np.sqrt(np.maximum(values, 0))
    targets = np.arange(per_day + per_day // 4 + steps, len(values))
    needed = values[targets] + values[targets - steps] + values[targets - per_day]
    targets = targets[~np.isnan(needed)]
    if not len(targets):
        return None
    targets = targets[np.unique(np.linspace(0, len(targets) - 1, max_predictions).astype(int))]

    def by_rule(target: int, back: int) -> float:
        known = roots[: target - steps + 1]
        errors = known[back:] - known[:-back]
        return calibrated(roots[target - back], errors[~np.isnan(errors)], per_day, quantile)

    uppers = [
        (
            Seasons(values[: target - steps + 1], per_day).upper(steps, quantile),
            by_rule(target, steps),
            by_rule(target, per_day),
        )
        for target in targets
    ]
    excess = values[targets, None] - np.array(uppers)
    losses = np.maximum(quantile * excess, (quantile - 1) * excess).mean(axis=0).tolist()
    return TrackRecord(len(targets), quantile, float((excess[:, 0] <= 1e-5).mean()), *losses)
