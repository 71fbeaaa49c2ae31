"""Removing the logs and outputs of workloads that ended long ago, or the oldest of too many."""

import asyncio
import os
import shutil
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from tidelane.model.errors import Refused
from tidelane.model.units import parse_duration, parse_size
from tidelane.server.cluster import Cluster
from tidelane.store.log_sources import LogSources

SWEEP_EVERY_S = 600.0


class LogRetention:
    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder
        self._keep_ns = _setting("TIDELANE_KEEP_LOGS", "30d", parse_duration)
        self._max_bytes = _setting("TIDELANE_LOGS_SIZE", "50GiB", parse_size) << 20
        self.max_outputs_mib = _setting("TIDELANE_OUTPUTS_SIZE", "5GiB", parse_size)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY_S)
            live, before_ns = self._cluster.state.workloads, time.time_ns() - self._keep_ns
            await asyncio.to_thread(sweep, self._folder, live, before_ns, self._max_bytes)


def _setting(name: str, default: str, parse: Callable[[str], int]) -> int:
    try:
        return parse(os.environ.get(name) or default)
    except ValueError as error:
        raise Refused(f"{name}: {error}") from None


def sweep(folder: Path, live: Container[str], before_ns: int, max_bytes: int) -> None:
    LogSources(folder).remove_older(before_ns)
    found = []
    for logs in folder.glob("*"):
        with suppress(OSError):
            files = [file.stat() for kind in ("*.log*", "*.tar*") for file in logs.glob(kind)]
            if files:  # Whatever else shares the folder is not ours to remove.
                written_ns = max(file.st_mtime_ns for file in files)
                found.append((written_ns, sum(file.st_size for file in files), logs.name))
    total = sum(size for _, size, _ in found)
    for written_ns, size, workload in sorted(found):
        if workload not in live and (written_ns < before_ns or total > max_bytes):
            shutil.rmtree(folder / workload, ignore_errors=True)
            total -= size
