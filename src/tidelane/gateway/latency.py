"""What the times to the first token say: when a replica has stalled, and how much it can take."""

import random
from collections import Counter, deque
from typing import NamedTuple

MAX_SAMPLES = 256
MIN_STALL_S = 1.0
FIRST_STALL_S = 5.0
"""Until an answer has shown what is usual."""
STALL_FACTOR = 3

MAX_OBSERVATIONS = 2000
MAX_OBSERVATION_AGE_S = 600
ALLOWED_MISS_RATE = 0.01
CHANCE_MISSES = 2
OBSERVATIONS_TO_GROW = 20


class Reservoir:
    """A uniform sample of durations, of bounded size."""

    def __init__(self) -> None:
        self.count = 0
        self.sample_us: list[int] = []

    def add(self, seconds: float) -> None:
        self.count += 1
        if self.count <= MAX_SAMPLES:
            self.sample_us.append(int(seconds * 1e6))
        elif (place := random.random() * self.count) < MAX_SAMPLES:
            self.sample_us[int(place)] = int(seconds * 1e6)


class StallThreshold:
    """How long a replica may leave all its requests unanswered. Slow services get longer."""

    def __init__(self) -> None:
        self.seconds = FIRST_STALL_S
        self._first_bytes_s: deque[float] = deque(maxlen=MAX_SAMPLES)

    def observe(self, first_byte_s: float) -> None:
        self._first_bytes_s.append(first_byte_s)

    def revise(self) -> None:
        if times_s := sorted(self._first_bytes_s):
            self.seconds = max(STALL_FACTOR * times_s[len(times_s) * 95 // 100], MIN_STALL_S)


class Observation(NamedTuple):
    time_s: float
    in_flight: int
    missed: bool


class LearntCapacity:
    """How many requests one replica takes at once while it meets the objective at p99.

    It falls at once to below the load at which misses begin, and grows by one at a time. Requests
    that miss even on an idle replica, such as very long prompts, say nothing about load, so their
    rate is allowed for at every load.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        """None while no load has been found to be too much."""
        self.missed_when_idle = False
        self._observations: deque[Observation] = deque(maxlen=MAX_OBSERVATIONS)

    def observe(self, now_s: float, in_flight: int, missed: bool) -> None:
        self._observations.append(Observation(now_s, in_flight, missed))

    def revise(self, now_s: float) -> None:
        observations = self._observations
        while observations and observations[0].time_s < now_s - MAX_OBSERVATION_AGE_S:
            observations.popleft()
        seen = Counter(each.in_flight for each in observations)
        misses = Counter(each.in_flight for each in observations if each.missed)
        # The first request that a replica gets is often slow.
        idle_rate = max(misses.pop(1, 0) - 1, 0) / (seen[1] or 1)
        self.missed_when_idle = idle_rate > ALLOWED_MISS_RATE
        too_many = _first_overload(seen, misses, ALLOWED_MISS_RATE + 2 * idle_rate)
        if too_many and (self.limit is None or too_many <= self.limit):
            self.limit = too_many - 1
        elif self.limit and too_many != self.limit + 1 and seen[self.limit] >= OBSERVATIONS_TO_GROW:
            self.limit += 1


def _first_overload(seen: Counter[int], misses: Counter[int], allowed_rate: float) -> int | None:
    """The lowest load of the first run of loads that has more misses than chance explains."""
    excess, first = 0.0, 0
    for in_flight in sorted(seen):
        if not excess:
            first = in_flight
        excess = max(excess + misses[in_flight] - allowed_rate * seen[in_flight], 0)
        if excess > CHANCE_MISSES:
            return first
    return None
