"""The limits of keys: a bucket for requests and one for tokens, which drain in a minute.

Every gateway keeps a copy of the buckets, and hears through the server what the others spend. So a
request waits for no one, and the limits still hold at each gateway while the server is away.
"""

import time
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from tidelane.model.protocol import ApiKey, Spending, Spent

WINDOW_S = 60


class Exceeded(NamedTuple):
    unit: Literal["requests", "tokens"]
    limit: int
    retry_after_s: float


class RateLimits:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.keys: Mapping[str, ApiKey] = {}
        self._clock = clock
        self._levels: dict[str, tuple[Spending, float]] = {}
        """By a key's digest: how full its buckets were, and when."""

    def set_keys(self, keys: Mapping[str, ApiKey]) -> None:
        self.keys = keys
        self._levels = {digest: level for digest, level in self._levels.items() if digest in keys}

    def exceeded(self, digest: str) -> Exceeded | None:
        """The limit that one more request would have to wait longest for."""
        key, level = self.keys[digest], self._level(digest)
        waits = []
        if key.rpm and (over := level.requests + 1 - key.rpm) > 0:
            waits.append(Exceeded("requests", key.rpm, over * WINDOW_S / key.rpm))
        if key.tpm and (over := level.tokens + 1 - key.tpm) > 0:
            waits.append(Exceeded("tokens", key.tpm, over * WINDOW_S / key.tpm))
        return max(waits, key=lambda wait: wait.retry_after_s, default=None)

    def spend(self, digest: str, amount: Spending) -> None:
        """A bucket may overflow. The key then waits until the excess has drained."""
        if digest in self.keys:
            add(self._level(digest), amount)

    def hear(self, spent: Spent) -> None:
        for digest, amount in spent.by_digest.items():
            if not spent.total:
                self.spend(digest, amount)
            elif digest in self.keys:
                level = self._level(digest)
                level.requests = max(level.requests, amount.requests)
                level.tokens = max(level.tokens, amount.tokens)

    def totals(self) -> Spent:
        return Spent({digest: self._level(digest) for digest in self._levels}, total=True)

    def _level(self, digest: str) -> Spending:
        key, now_s = self.keys[digest], self._clock()
        before, then_s = self._levels.get(digest) or (Spending(), now_s)
        windows = (now_s - then_s) / WINDOW_S
        level = Spending(
            max(before.requests - windows * key.rpm, 0) if key.rpm else 0,
            max(before.tokens - windows * key.tpm, 0) if key.tpm else 0,
        )
        self._levels[digest] = level, now_s
        return level


def add(total: Spending, amount: Spending) -> None:
    total.requests += amount.requests
    total.tokens += amount.tokens
