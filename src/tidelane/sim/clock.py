"""Virtual time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVarTuple

from tidelane.model.units import NEVER

Arguments = TypeVarTuple("Arguments")


class Clock:
    """Actions that are due together run in the order in which they were asked for."""

    def __init__(self) -> None:
        self.now = 0
        self._due: list[tuple[int, int, Callable[..., object], tuple[Any, ...]]] = []
        self._numbers = count()

    @property
    def next_ns(self) -> int:
        return self._due[0][0] if self._due else NEVER

    def at(self, at_ns: int, action: Callable[[*Arguments], object], *given: *Arguments) -> None:
        heappush(self._due, (max(at_ns, self.now), next(self._numbers), action, given))

    def after(self, ns: int, action: Callable[[*Arguments], object], *given: *Arguments) -> None:
        self.at(self.now + ns, action, *given)

    def advance(self, to_ns: int) -> None:
        while self._due and self._due[0][0] <= to_ns:
            self.now, _, action, given = heappop(self._due)
            action(*given)
        self.now = to_ns
