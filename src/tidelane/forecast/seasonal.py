"""Predicting a series from its latest values and from the same time on earlier days.

It is one small regression for each step ahead, on the change from the last value. So a shift in
level is followed at once, and a pattern counts for as much as it has lately been worth.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tidelane.forecast.track import Floats

Slots = NDArray[np.intp]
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


class _Middle(NamedTuple):
    weights: Floats | None
    """None if the last value has lately done better."""
    lower_error: float


class _Upper(NamedTuple):
    plain_error: float
    weights: Floats | None = None
    bounds: tuple[Floats, Floats] | None = None
    """The range of each feature that the fit has seen."""
    error: float = 0


@dataclass
class Fits:
    """What has been learned from a series. It may be used again when the series has grown."""

    middle: dict[int, _Middle] = field(default_factory=dict)
    upper: dict[tuple[int, float], _Upper] = field(default_factory=dict)


class Seasons:
    """Works on square roots, since errors grow with the level. NaN is a gap."""

    def __init__(self, values: Floats, per_day: int, fits: Fits | None = None) -> None:
        known = ~np.isnan(values)
        if not known.any():
            raise ValueError("there is no demand on record yet.")
        self._per_day, self._fits = per_day, fits or Fits()
        self._roots = roots = np.sqrt(np.maximum(values[known.argmax() :], 0))
        places = np.arange(len(roots))
        self._level = roots[np.maximum.accumulate(np.where(np.isnan(roots), 0, places))]
        self._totals = np.concatenate(([0], np.cumsum(self._level)))
        self._origins = places[-DAYS_FITTED * per_day :]
        self._daily = _same_time(roots, per_day, 7, per_day)
        self._weekly = _same_time(roots, 7 * per_day, 4, per_day)
        self._recent_now = self._recent(places[-1:])

    def predict(self, steps: int) -> Prediction:
        """For the slot that many steps after the last, up to a day."""
        if steps not in self._fits.middle:
            self._fits.middle[steps] = self._fit_middle(steps)
        weights, lower_error = self._fits.middle[steps]
        root = self._level[-1] + (0 if weights is None else weights @ self._latest(steps))
        expected = _squared(root)
        return Prediction(
            min(_squared(root + lower_error), expected), expected, weights is not None
        )

    def upper(self, steps: int, quantile: float = UPPER) -> float:
        """Fitted by itself, since what tells of a likely value says little of a high one."""
        if (steps, quantile) not in self._fits.upper:
            self._fits.upper[steps, quantile] = self._fit_upper(steps, quantile)
        fit = self._fits.upper[steps, quantile]
        plain = _squared(self._level[-1] + fit.plain_error)
        if fit.weights is None or fit.bounds is None:
            return plain
        root = self._level[-1] + fit.weights @ self._latest(steps).clip(*fit.bounds)
        # A tail is fitted on few points. The plain rule hedges against their having misled it.
        return (2 * _squared(root + fit.error) + plain) / 3

    def _fit_middle(self, steps: int) -> _Middle:
        past, changes, importance = self._examples(steps)
        if len(changes) >= MIN_POINTS:
            # The first day had no day before it, and would teach the fit to do without one.
            importance = np.where(past[-2:].any(axis=0), importance, importance / 100)
            weights = self._fit(past, changes, importance, 0.5, _MIDDLE)
            misses, day = changes - weights @ past, slice(-self._per_day, None)
            if np.square(misses[day]).sum() <= np.square(changes[day]).sum() + 1e-9:
                return _Middle(weights, _error_at(misses, self._per_day, LOWER))
        return _Middle(None, _error_at(changes, self._per_day, LOWER))

    def _fit_upper(self, steps: int, quantile: float) -> _Upper:
        past, changes, importance = self._examples(steps)
        plain_error = _error_at(changes, self._per_day, quantile)
        if len(changes) < 3 * MIN_POINTS:
            return _Upper(plain_error)
        weights = self._fit(past, changes, importance, quantile, _TAIL)
        error = _error_at(changes - weights @ past, self._per_day, quantile)
        return _Upper(plain_error, weights, (past.min(axis=1), past.max(axis=1)), error)

    def _examples(self, steps: int) -> tuple[Floats, Floats, Floats]:
        """Past features, the changes that followed, and the weight of each."""
        at = self._origins
        changes = self._roots[at[:-steps] + steps] - self._level[at[:-steps]]
        known = ~np.isnan(changes)
        past = self._features(at, self._recent_then, steps)[:, :-steps].compress(known, axis=1)
        importance = np.exp2((at[:-steps] - at[-1]) / self._per_day / HALF_LIFE_DAYS)
        return past, changes[known], importance[known]

    def _latest(self, steps: int) -> Floats:
        return self._features(self._origins[-1:], self._recent_now, steps)[:, 0]

    def _features(self, at: Slots, recent: list[Floats], steps: int) -> Floats:
        daily, weekly = self._daily[at + steps], self._weekly[at + steps]
        usual = daily - self._daily[at]
        # The week counts only where it differs from the day, so the first week is no exception.
        week = (weekly - daily, weekly - self._weekly[at] - usual)
        table = np.array([*recent, *week, daily - self._level[at], usual])
        table[np.isnan(table)] = 0
        return table

    @cached_property
    def _recent_then(self) -> list[Floats]:
        return self._recent(self._origins)

    def _recent(self, at: Slots) -> list[Floats]:
        """The features that are the same for any number of steps ahead."""

        def mean_of_last(count: int) -> Floats:
            first = np.maximum(at + 1 - count, 0)
            return np.asarray((self._totals[at + 1] - self._totals[first]) / (at + 1 - first))

        latest = self._level[np.maximum(at - np.arange(4)[:, None], 0)]
        # A spike and a dip are undone in different ways, so the extremes count apart.
        recent = [latest[1], latest.max(axis=0), latest.min(axis=0)]
        recent += [mean_of_last(count) for count in (max(self._per_day // 4, 12), self._per_day)]
        return [np.ones(len(at)), *(series - latest[0] for series in recent)]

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
    return _squared(root + _error_at(errors, per_day, quantile))


def _error_at(errors: Floats, per_day: int, quantile: float) -> float:
    recent = errors[-DAYS_CALIBRATED * per_day :] if len(errors) else np.zeros(1)
    rank = min(int(quantile * len(recent)), len(recent) - 1)
    return float(np.partition(recent, rank)[rank])


def _squared(root: float) -> float:
    return round(max(float(root), 0) ** 2, 6)


def _same_time(roots: Floats, period: int, periods: int, ahead: int) -> Floats:
    """For each slot, and so many to come, the mean of that slot in the periods before."""
    size = len(roots) + ahead
    known = ~np.isnan(roots)
    values, sums, counts = np.where(known, roots, 0), np.zeros(size), np.zeros(size)
    for back in range(period, min(period * periods + 1, size), period):
        sums[back:] += values[: size - back]
        counts[back:] += known[: size - back]
    return np.asarray(sums / np.where(counts, counts, np.nan))
