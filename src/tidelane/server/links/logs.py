"""The server's copy of every workload's output, which outlives the node that it came from."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.protocol import LogChunk
from tidelane.model.records import Allocation
from tidelane.server.cluster import Cluster
from tidelane.store.log_files import LogFile, logs_in

log = logging.getLogger(__name__)

POLL_S = 0.05
POLL_S_PER_FILE = 0.002
"""Following a service of a thousand replicas must not take the server's core."""
MAX_EXITED = 10_000


class Logs:
    """One file for each allocation, in a folder for each workload."""

    def __init__(self, cluster: Cluster, folder: Path, redact: Callable[[LogChunk], bytes]) -> None:
        """`redact` gives what to keep of a chunk, at the same length."""
        self._cluster, self.folder, self._redact = cluster, folder, redact
        self._exited: dict[str, Allocation] = {}
        """An evicted job's last lines arrive after its exit, so that they delay no hand-over."""

    def append(self, node: str, chunk: LogChunk) -> int | None:
        """Returns where the copy ends, if the chunk does not go on from there."""
        id_ = chunk.allocation
        allocation = self._cluster.state.allocations.get(id_) or self._exited.get(id_)
        if allocation is None or allocation.node != node:
            return None
        file = LogFile(self.folder / allocation.workload / f"{id_}.log")
        try:
            return file.append(chunk.offset, self._redact(chunk), chunk.after_gap)
        except OSError as error:
            log.warning("cannot keep the log of %s: %s", id_, error.strerror)
            return None

    async def read(self, workload: str, follow: bool, rank: int | None) -> AsyncIterator[bytes]:
        """Attempt after attempt, and within one, member after member."""
        folder, files = self.folder / workload, dict[str, LogFile]()
        while True:
            record = self._cluster.state.workloads.get(workload)
            last_pass = not follow or record is None or record.finished_ns is not None
            starts = logs_in(folder)
            for (_, _, its_rank, *_), name in sorted((_numbers(workload, n), n) for n in starts):
                if rank in (None, its_rank):
                    for data in files.setdefault(name, LogFile(folder / name)).news(starts[name]):
                        yield data
                        await asyncio.sleep(0)  # The scheduler shares this thread.
            if last_pass:
                return
            await asyncio.sleep(max(POLL_S, len(files) * POLL_S_PER_FILE))

    def committed(self, _: list[Event], decision: Decision) -> None:
        for change in decision.changes:
            if change.after is None and isinstance(change.before, Allocation):
                self._exited[change.before.id] = change.before
                if len(self._exited) > MAX_EXITED:
                    del self._exited[next(iter(self._exited))]


def _numbers(workload: str, name: str) -> list[int]:
    """An allocation's attempt, serial and rank and, but for the first, its place in a replica."""
    return [int(part) for part in name.removeprefix(f"{workload}-").removesuffix(".log").split("-")]
