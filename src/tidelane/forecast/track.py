"""The latest stretch of a series, in equal slots of time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
CHUNK = 288
"""Slots that are stored together."""


class Track:
    """A slot that nothing was put in is a gap, and reads as NaN."""

    def __init__(self, step_ns: int, span_ns: int) -> None:
        self.step_ns = step_ns
        self.length = span_ns // step_ns
        self._ring = np.full(self.length, np.nan)
        self._cells = self._ring.data.cast("B").cast("d")
        """The same memory, for single values: NumPy is slow at those."""
        self._last = -1
        self._unsaved: set[int] = set()

    def raise_to(self, at_ns: int, value: float) -> None:
        """A slot keeps the highest value that it was given."""
        slot = at_ns // self.step_ns
        if slot == self._last + 1:
            self._last = slot
        elif slot != self._last or self._cells[slot % self.length] >= value:
            if slot > self._last:
                self.write(slot, np.array([value]))
            return
        self._cells[slot % self.length] = value
        self._unsaved.add(slot // CHUNK)

    def write(self, first: int, values: Floats) -> None:
        """Put values in the slots from `first` on. Gaps among them change nothing."""
        last = max(self._last, first + len(values) - 1)
        skipped = np.arange(max(self._last, last - self.length) + 1, last + 1)
        self._ring[skipped % self.length], self._last = np.nan, last
        slots = first + np.arange(len(values))
        kept = ~np.isnan(values) & (slots > last - self.length)
        self._ring[slots[kept] % self.length] = values[kept]
        self._unsaved.update((slots[kept] // CHUNK).tolist())

    def read(self, first: int, count: int) -> Floats:
        values = np.full(count, np.nan)
        start, stop = max(first, self._last - self.length + 1), min(first + count, self._last + 1)
        if start < stop:
            place = start % self.length
            head = self._ring[place : place + stop - start]
            tail = self._ring[: stop - start - len(head)]
            np.concatenate((head, tail), out=values[start - first : stop - first])
        return values

    def before(self, at_ns: int) -> Floats:
        """From the first value that is held to the last slot that is over by then."""
        values = self.read(at_ns // self.step_ns - self.length, self.length)
        known = ~np.isnan(values)
        return values[known.argmax() :] if known.any() else values[:0]

    def take_unsaved(self) -> Iterator[tuple[int, bytes]]:
        unsaved, self._unsaved = self._unsaved, set()
        for chunk in sorted(unsaved):
            yield chunk, self.read(chunk * CHUNK, CHUNK).astype("<f4").tobytes()

    def restore(self, chunk: int, data: bytes) -> None:
        values = np.frombuffer(data, "<f4").astype(float)
        # Trailing gaps are the future, and must not move the last slot past the present.
        known = np.flatnonzero(~np.isnan(values))
        self.write(chunk * CHUNK, values[: known.max(initial=-1) + 1])
        self._unsaved.discard(chunk)
