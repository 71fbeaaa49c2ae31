"""Which node may add to the log of an allocation, for logs that are not yet complete.

A log can arrive long after its allocation has left the database, and at another server. Each entry
is the name of an empty file, which is made in one step and needs no block of a full disk.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SEPARATOR = "@"


class LogSource(NamedTuple):
    allocation: str
    workload: str
    node: str


class LogSources:
    def __init__(self, logs: Path) -> None:
        self._folder = logs / ".sources"

    def add(self, source: LogSource) -> None:
        with suppress(OSError):
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (self._folder / _SEPARATOR.join(source)).touch(0o600)

    def find(self, allocation: str) -> LogSource | None:
        with suppress(OSError):
            for name in os.listdir(self._folder):
                if name.partition(_SEPARATOR)[0] == allocation:
                    return LogSource(*name.split(_SEPARATOR, 2))
        return None

    def remove(self, source: LogSource) -> None:
        with suppress(OSError):
            (self._folder / _SEPARATOR.join(source)).unlink()

    def remove_older(self, before_ns: int) -> None:
        """Those of nodes that never came back, or that run an earlier release."""
        with suppress(OSError):
            for entry in self._folder.iterdir():
                if entry.stat().st_mtime_ns < before_ns:
                    entry.unlink()
