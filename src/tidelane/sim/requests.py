"""Single requests: they arrive at random, wait in order for a free slot, and take their time."""

from array import array
from bisect import bisect_right
from heapq import heappop, heappush
from math import exp, inf

import numpy as np

from tidelane.agent.reflex import QUIET_S
from tidelane.model.specs.workloads import ServiceSpec
from tidelane.model.units import SECOND
from tidelane.sim.tally import Floats

MAX_PER_S = 50
"""Above this peak rate, fewer and longer requests stand for the real ones, with as many in hand."""
_DRAWN_S = 3600.0


class Requests:
    def __init__(
        self,
        spec: ServiceSpec,
        curve: tuple[Floats, Floats],
        request_ns: int,
        seed: int,
        now_s: float,
    ) -> None:
        self._times_s, self._in_hand = curve[0], curve[1] * spec.concurrency
        self._request_s = request_ns / SECOND
        self._takes_s = max(self._request_s, float(self._in_hand.max()) / MAX_PER_S)
        self.weight = self._takes_s / self._request_s
        """How many real requests each stands for."""
        self.slowdown = 1.0
        """How much longer they take while their replicas have to share a card's time."""
        self.waited_from_s, self.waited_s = array("d"), array("d")
        """The arrival and the wait of each request that found no free slot."""
        self.timeout_s = spec.queue_timeout / SECOND
        self._seed, self._born_s = seed, now_s
        self._random = np.random.default_rng(seed)
        self._arrivals_s: list[float] = []
        """Those that have been drawn, and from `_next` on have not been given a slot."""
        self._next = 0
        self._now_s = self._drawn_to_s = self._quiet_until_s = now_s
        self._ends_s: list[float] = []
        self._slots = self._waiting = self._peak = 0

    @property
    def next_s(self) -> float:
        """The arrival of the first request that has no slot yet, if it has been drawn."""
        return self._arrivals_s[self._next] if self._next < len(self._arrivals_s) else inf

    def set_slots(self, now_s: float, slots: int) -> None:
        self.advance(now_s)
        self._slots = slots

    def count(self, now_s: float) -> tuple[int, int]:
        """The most that were served or waiting at once since the last call, and how many are."""
        if self._ends_s or now_s >= self._quiet_until_s:
            self.advance(now_s)
        peak, self._peak = self._peak, len(self._ends_s) + self._waiting
        return peak, self._peak

    def advance(self, now_s: float) -> None:
        while self._drawn_to_s < now_s + _DRAWN_S / 2:
            drawn = self._draw(self._random, self._drawn_to_s).tolist()
            self._arrivals_s, self._next = self._arrivals_s[self._next :] + drawn, 0
            self._drawn_to_s += _DRAWN_S
        arrivals, ends, slots, peak = self._arrivals_s, self._ends_s, self._slots, self._peak
        index, arrived = self._next, bisect_right(arrivals, now_s, self._next)
        at_s, takes_s = self._now_s, self._takes_s * self.slowdown
        while index < arrived:
            if (came_s := arrivals[index]) > at_s:
                at_s = came_s
            while ends and ends[0] <= at_s:
                heappop(ends)
            if len(ends) >= slots:
                free_s, gives_up_s = ends[0] if slots else inf, came_s + self.timeout_s
                if (at_s := min(free_s, gives_up_s)) > now_s:
                    break
                peak = max(peak, len(ends) + bisect_right(arrivals, at_s, index) - index)
                if free_s < gives_up_s:
                    continue
            else:
                heappush(ends, at_s + takes_s)
                if len(ends) > peak:
                    peak = len(ends)
            if at_s > came_s:
                self.waited_from_s.append(came_s)
                self.waited_s.append(at_s - came_s)
            index += 1
        while ends and ends[0] <= now_s:
            heappop(ends)
        self._next, self._now_s, self._waiting = index, now_s, arrived - index
        self._peak = max(peak, len(ends) + self._waiting)
        if not ends:
            self._quiet_until_s = min(self.next_s, self._drawn_to_s - _DRAWN_S / 2)

    def waits(self, from_s: float, to_s: float) -> tuple[int, Floats]:
        """How many arrived in that time, and the waits above zero. Some last until `to_s`."""
        self.advance(max(to_s, self._now_s))
        unserved_s = np.array(self._arrivals_s[self._next : self._next + self._waiting])
        came_s = np.concatenate((self.waited_from_s, unserved_s))
        waits_s = np.concatenate((self.waited_s, to_s - unserved_s))
        # Drawing them again costs less than keeping millions of times.
        random, count = np.random.default_rng(self._seed), 0
        for start_s in np.arange(self._born_s, to_s, _DRAWN_S).tolist():
            drawn = self._draw(random, start_s)
            count += int(np.count_nonzero((drawn >= from_s) & (drawn <= to_s)))
        return count, waits_s[(came_s >= from_s) & (came_s <= to_s)]

    def chance_of_quiet(self, in_hand: float, pause_ns: int) -> float:
        """The part of the time that a replica with so many in hand leaves to a job beside it.

        One request stops the job, which also loses a pause and the quiet around each spell.
        """
        return exp(-in_hand * (1 + (pause_ns / SECOND + QUIET_S) / self._request_s))

    def _draw(self, random: np.random.Generator, from_s: float) -> Floats:
        """A Poisson process that follows the demand, made by thinning one at its highest rate."""
        to_s = from_s + _DRAWN_S
        first, last = np.searchsorted(self._times_s, (from_s, to_s))
        highest = self._in_hand[max(first - 1, 0) : last + 1].max()
        count = random.poisson(highest / self._takes_s * _DRAWN_S)
        times_s = np.sort(random.uniform(from_s, to_s, count))
        kept = random.uniform(0, highest, count) < np.interp(times_s, self._times_s, self._in_hand)
        return np.asarray(times_s[kept])
