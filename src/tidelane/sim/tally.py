"""An amount that changes in steps, to be summed over any stretch of time afterwards."""

from array import array

import numpy as np
from numpy.typing import NDArray

from tidelane.model.units import SECOND

Floats = NDArray[np.float64]


class Tally:
    def __init__(self) -> None:
        self._times_s, self._steps = array("d", [0]), array("d", [0])
        self.level = 0.0
        """After all its shifts."""

    def shift(self, at_ns: int, by: float) -> None:
        """Shifts may come in any order of time."""
        self._times_s.append(at_ns / SECOND)
        self._steps.append(by)
        self.level += by

    def set(self, at_ns: int, level: float) -> None:
        if level != self.level:
            self.shift(at_ns, level - self.level)
            self.level = level

    def add(self, from_ns: int, to_ns: int, amount: float) -> None:
        self.shift(from_ns, amount)
        self.shift(to_ns, -amount)

    def levels(self) -> tuple[Floats, Floats]:
        """The times of its steps, and the amount after each."""
        order = np.argsort(self._times_s, kind="stable")
        return np.array(self._times_s)[order], np.cumsum(np.array(self._steps)[order]).round(9)

    def sums(self, edges_s: Floats) -> Floats:
        """Amount times seconds, between each edge and the next."""
        times_s, levels = self.levels()
        totals = np.concatenate(([0], np.cumsum(levels[:-1] * np.diff(times_s))))
        last = np.searchsorted(times_s, edges_s, side="right") - 1
        return np.diff(totals[last] + levels[last] * (edges_s - times_s[last]))
