"""True time, and chance."""

import random
from heapq import heappop, heappush
from itertools import count

from tidelane.model.units import SECOND


class World:
    def __init__(self, seed, tell=lambda *_: None):
        self.random = random.Random(seed)
        self.now = 1_800_000_000 * SECOND
        self.stormy = True
        """Whether faults still happen."""
        self.tell = tell
        self._agenda, self._order = [], count()

    def fault(self, chance):
        return self.stormy and self.random.random() < chance

    def after(self, least_s, most_s, act, *arguments):
        self.at(self.now + int(self.random.uniform(least_s, most_s) * SECOND), act, *arguments)

    def at(self, time_ns, act, *arguments):
        heappush(self._agenda, (time_ns, next(self._order), act, arguments))

    def run_for(self, seconds):
        end_ns = self.now + seconds * SECOND
        for _ in range(200_000):
            if not self._agenda or self._agenda[0][0] > end_ns:
                self.now = end_ns
                return
            self.now, _, act, arguments = heappop(self._agenda)
            act(*arguments)
        raise AssertionError("rule 5: the cluster never comes to rest")
