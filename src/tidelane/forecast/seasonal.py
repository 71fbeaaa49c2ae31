"""Predicting a series from its latest values and from the same time on earlier days.

It is one small regression for each step ahead, on the change from the last value. So a shift in
level is followed at once, and a pattern counts for as much as it has lately been worth.
"""

from typing import NamedTuple

import numpy as np

from tidelane.forecast.track import Floats

UPPER = 0.95
LOWER = 0.1
MIN_POINTS = 12
DAYS_FITTED = 14
HALF_LIFE_DAYS = 7
DAYS_CALIBRATED = 7


class _FitSettings(NamedTuple):
    prior_weight: int
    """In observations. Before there is evidence, it expects today to move as earlier days did."""
    passes: int


_MIDDLE = _FitSettings(prior_weight=2, passes=1)
_TAIL = _FitSettings(prior_weight=20, passes=8)


class Prediction(NamedTuple):
    lower: float
    expected: float
    following: bool
    """False if it is only the last value, which has lately done better."""


class Seasons:
    """Works on square roots, since errors grow with the level. NaN is a gap."""

    def __init__(self, values: Floats, per_day: int) -> None:
        known = np.flatnonzero(~np.isnan(values))
        if not len(known):
            raise ValueError("there is no demand on record yet.")
        self._per_day = per_day
        self._roots = roots = np.sqrt(np.maximum(values[known[0] :], 0))
        places = np.arange(len(roots))
        self._level = level = roots[np.maximum.accumulate(np.where(np.isnan(roots), 0, places))]
        self._origins = places[-DAYS_FITTED * per_day :]
        totals = np.concatenate(([0], np.cumsum(level)))
        at = self._origins

        def mean_of_last(count: int) -> Floats:
            first = np.maximum(at + 1 - count, 0)
            return np.asarray((totals[at + 1] - totals[first]) / (at + 1 - first))

        latest = np.array([level[np.maximum(at - back, 0)] for back in range(4)])
        # A spike and a dip are undone in different ways, so the extremes count apart.
        recent = [latest[1], latest.max(axis=0), latest.min(axis=0)]
        recent += [mean_of_last(count) for count in (max(per_day // 4, 12), per_day)]
        self._recent = [series - level[at] for series in recent]
        self._importance = 0.5 ** ((at[-1] - at) / per_day / HALF_LIFE_DAYS)
        self._daily = _same_time(roots, per_day, 7, per_day)
        self._weekly = _same_time(roots, 7 * per_day, 4, per_day)

    def predict(self, steps: int) -> Prediction:
        """For the slot that many steps after the last, up to a day."""
        past, changes, importance, latest = self._examples(steps)
        change, errors, following = 0.0, changes, False
        if len(changes) >= MIN_POINTS:
            # The first day had no day before it, and would teach the fit to do without one.
            importance = np.where(past[-2:].any(axis=0), importance, importance / 100)
            weights = self._fit(past, changes, importance, 0.5, _MIDDLE)
            misses, day = changes - weights @ past, slice(-self._per_day, None)
            if np.square(misses[day]).sum() <= np.square(changes[day]).sum() + 1e-9:
                change, errors, following = float(weights @ latest), misses, True
        root = self._level[-1] + change
        expected = round(max(float(root), 0) ** 2, 6)
        lower = calibrated(root, errors, self._per_day, LOWER)
        return Prediction(min(lower, expected), expected, following)

    def upper(self, steps: int, quantile: float = UPPER) -> float:
        """Fitted by itself, since what tells of a likely value says little of a high one."""
        past, changes, importance, latest = self._examples(steps)
        plain = calibrated(self._level[-1], changes, self._per_day, quantile)
        if len(changes) < 3 * MIN_POINTS:
            return plain
        weights = self._fit(past, changes, importance, quantile, _TAIL)
        root = self._level[-1] + weights @ latest.clip(past.min(axis=1), past.max(axis=1))
        fitted = calibrated(root, changes - weights @ past, self._per_day, quantile)
        # A tail is fitted on few points. The plain rule hedges against their having misled it.
        return (2 * fitted + plain) / 3

    def _examples(self, steps: int) -> tuple[Floats, Floats, Floats, Floats]:
        """Past features, the changes that followed, the weight of each, and the features now."""
        at, level = self._origins, self._level[self._origins]
        features = [np.ones(len(at)), *self._recent]
        daily, weekly = self._daily[at + steps], self._weekly[at + steps]
        usual = daily - self._daily[at]
        # The week counts only where it differs from the day, so the first week is no exception.
        features += (weekly - daily, weekly - self._weekly[at] - usual, daily - level, usual)
        table = np.array(features)
        table[np.isnan(table)] = 0
        changes = self._roots[at[:-steps] + steps] - level[:-steps]
        known = ~np.isnan(changes)
        past = table[:, :-steps].compress(known, axis=1)
        return past, changes[known], self._importance[:-steps][known], table[:, -1]

    def _fit(
        self,
        past: Floats,
        changes: Floats,
        importance: Floats,
        quantile: float,
        settings: _FitSettings,
    ) -> Floats:
        """Least squares, reweighted toward the least pinball loss."""
        prior = np.zeros(len(past))
        prior[-1] = 1
        # Scaled by each feature's own size, so that a pattern that shows once a day still counts.
        pull = settings.prior_weight * np.square(past).mean(axis=1) + 1e-9

        def solve(importances: Floats) -> Floats:
            weighted = past * (importances / importances.mean())
            left, right = weighted @ past.T + np.diag(pull), weighted @ changes + pull * prior
            return np.asarray(np.linalg.solve(left, right), dtype=float)

        weights = solve(importance)
        for _ in range(settings.passes):
            misses = changes - weights @ past
            sizes = np.abs(misses)
            tilt = np.where(misses > 0, quantile, 1 - quantile)
            weights = solve(importance * tilt / np.maximum(sizes, sizes.mean() / 2 + 1e-9))
        return weights


def calibrated(root: float, errors: Floats, per_day: int, quantile: float) -> float:
    """A quantile around a prediction, from its past errors. Both are in square roots."""
    recent = errors[-DAYS_CALIBRATED * per_day :] if len(errors) else np.zeros(1)
    rank = min(int(quantile * len(recent)), len(recent) - 1)
    return round(max(float(root + np.partition(recent, rank)[rank]), 0) ** 2, 6)


def _same_time(roots: Floats, period: int, periods: int, ahead: int) -> Floats:
    """For each slot, and so many to come, the mean of that slot in the periods before."""
    size = len(roots) + ahead
    known = ~np.isnan(roots)
    values, sums, counts = np.where(known, roots, 0), np.zeros(size), np.zeros(size)
    for back in range(period, min(period * periods + 1, size), period):
        sums[back:] += values[: size - back]
        counts[back:] += known[: size - back]
    return np.asarray(sums / np.where(counts, counts, np.nan))
