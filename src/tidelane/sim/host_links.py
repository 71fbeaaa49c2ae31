"""Copies between GPUs and host memory. Those on one node share its bandwidth."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import ceil

from tidelane.sim.clock import Clock


@dataclass(slots=True)
class _Copy:
    left_ns: float
    """At its full rate."""
    rate: int
    done: Callable[[], None]


class HostLink:
    def __init__(self, clock: Clock, rate: int) -> None:
        self._clock, self._rate = clock, rate
        self._copies: dict[Hashable, _Copy] = {}
        self._speed = 1.0
        """The part of its full rate that each copy gets."""
        self._since_ns = self._turn = 0

    def copy(self, key: Hashable, alone_ns: int, rate: int, done: Callable[[], None]) -> None:
        """`rate` is what all its GPUs together would copy in a second, with nothing in the way."""
        self._settle()
        self._copies[key] = _Copy(alone_ns, rate, done)
        self._plan()

    def cancel(self, key: Hashable) -> None:
        if key in self._copies:
            self._settle()
            del self._copies[key]
            self._plan()

    def _settle(self) -> None:
        for copy in self._copies.values():
            copy.left_ns -= (self._clock.now - self._since_ns) * self._speed
        self._since_ns = self._clock.now

    def _plan(self) -> None:
        self._turn += 1
        if copies := self._copies.values():
            self._speed = min(self._rate / sum(copy.rate for copy in copies), 1)
            first_ns = ceil(min(copy.left_ns for copy in copies) / self._speed)
            self._clock.after(first_ns, self._finish, self._turn)

    def _finish(self, turn: int) -> None:
        if turn == self._turn:
            self._settle()
            over = [key for key, copy in self._copies.items() if copy.left_ns < 1]
            finished = [self._copies.pop(key) for key in over]
            self._plan()
            for copy in finished:
                copy.done()
