"""What it costs that requests arrive at random, and not as a smooth flow."""

from math import ceil, exp

import numpy as np

from tidelane.agent.reflex import QUIET_S
from tidelane.model.units import SECOND

MAX_DRAWS = 256


class ArrivalNoise:
    def __init__(self, request_ns: int, pause_ns: int, seed: int) -> None:
        self._request_ns = request_ns
        self._gap_ns = pause_ns + QUIET_S * SECOND
        """What a job loses around each spell of requests."""
        self._random = np.random.default_rng(seed)

    def peak(self, in_hand: float, during_ns: int) -> float:
        """The most requests at once, where the count is new after each request's length."""
        draws = min(ceil(during_ns / self._request_ns), MAX_DRAWS)
        return float(self._random.poisson(in_hand, draws).max())

    def usable(self, in_hand: float) -> float:
        """The part of a replica's idle time in which the job beside it gets to run."""
        return exp(-in_hand * self._gap_ns / self._request_ns)
