"""Sources that have failed, by site. Not journaled: after a restart each is tried at once."""

from collections.abc import Iterable
from typing import NamedTuple

from tidelane.model.data import Copy
from tidelane.model.units import HOUR, MINUTE, SECOND

FIRST_RETRY_NS, LAST_RETRY_NS = 5 * SECOND, 5 * MINUTE
STRIKES = 3
"""After so many failures other nodes are tried first, and no node is rented at that site."""
DISTRUST_NS = HOUR


class _Failure(NamedTuple):
    """Of one source at one site, since it last worked there."""

    times: int = 0
    retry_ns: int = 0
    reason: str = ""


class FetchFailures:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[str | None, _Failure]] = {}

    def failed(self, copy: Copy, site: str | None, now_ns: int) -> int:
        """Returns when its source may be tried again at that site."""
        times, retry_ns, _ = self._at(copy.key, site)
        if now_ns >= retry_ns:  # Nodes that fail together count once.
            times, retry_ns = (
                times + 1,
                now_ns + min(FIRST_RETRY_NS << min(times, 16), LAST_RETRY_NS),
            )
        reason = f"{copy.dataset} cannot be fetched to {copy.node}: {copy.fault}"
        self._by_key.setdefault(copy.key, {})[site] = _Failure(times, retry_ns, reason)
        return retry_ns

    def worked(self, copy: Copy, site: str | None) -> None:
        self._by_key.get(copy.key, {}).pop(site, None)

    def forget(self, key: str) -> None:
        self._by_key.pop(key, None)

    def retry_ns(self, key: str, site: str | None) -> int:
        return self._at(key, site).retry_ns

    def keeps_failing(self, key: str, site: str | None, now_ns: int) -> bool:
        times, retry_ns, _ = self._at(key, site)
        return times >= STRIKES and now_ns < retry_ns + DISTRUST_NS

    def latest(self, keys: Iterable[str]) -> str:
        """In words; empty if none of these has failed."""
        failures = (each for key in keys for each in self._by_key.get(key, {}).values())
        return max(failures, key=lambda each: each.retry_ns, default=_Failure()).reason

    def _at(self, key: str, site: str | None) -> _Failure:
        return self._by_key.get(key, {}).get(site) or _Failure()
