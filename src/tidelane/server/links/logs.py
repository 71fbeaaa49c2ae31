"""The server's copy of every workload's output, which outlives the node that it came from."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from pathlib import Path

from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.log_pieces import LogPiece
from tidelane.model.protocol import LogChunk, LogStored, LogsWanted
from tidelane.model.records import Allocation, Record
from tidelane.model.states import NOMINATED
from tidelane.server.cluster import Cluster
from tidelane.store.log_files import LogFile, logs_in
from tidelane.store.log_sources import LogSource, LogSources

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
        self._sources = LogSources(folder)

    def append(self, node: str, chunk: LogChunk) -> LogsWanted | LogStored | None:
        """Returns the answer to the node, if one is due."""
        id_, source = chunk.allocation, self.source_of(chunk.allocation)
        if source is None or source.node != node:
            return LogStored(id_) if chunk.last else None
        if chunk.offset or chunk.data:
            file = LogFile(self.folder / source.workload / f"{id_}.log")
            try:
                end = file.append(chunk.offset, self._redact(chunk), chunk.after_gap)
            except OSError as error:
                log.warning("cannot keep the log of %s: %s", id_, error.strerror)
                return None
            if end is not None:
                return LogsWanted(id_, end)
        if not chunk.last:
            return None
        self._sources.remove(source)
        return LogStored(id_)

    def source_of(self, id_: str) -> LogSource | None:
        if allocation := self._cluster.state.allocations.get(id_) or self._exited.get(id_):
            return LogSource(id_, allocation.workload, allocation.node)
        return self._sources.find(id_)

    def last_bytes(self, workload: str, total: int) -> dict[str, int]:
        """Where to start in each log for so many bytes in all, shared evenly among the logs."""
        folder, ends = self.folder / workload, dict[str, int]()
        for name, starts in logs_in(folder).items():
            with suppress(FileNotFoundError):
                ends[name.removesuffix(".log")] = LogFile(folder / name).end(starts)
        offsets: dict[str, int] = {}
        for id_ in sorted(ends, key=ends.__getitem__):
            taken = min(ends[id_], total // (len(ends) - len(offsets)))
            offsets[id_], total = ends[id_] - taken, total - taken
        return offsets

    async def read(
        self, workload: str, follow: bool, rank: int | None, offsets: Mapping[str, int]
    ) -> AsyncIterator[LogPiece]:
        """Attempt after attempt, and within one, member after member, each from its offset."""
        folder, files = self.folder / workload, dict[str, LogFile]()
        while True:
            record = self._cluster.state.workloads.get(workload)
            last_pass = not follow or record is None or record.finished_ns is not None
            starts = logs_in(folder)
            for (_, _, its_rank, *_), name in sorted((_numbers(workload, n), n) for n in starts):
                if rank not in (None, its_rank):
                    continue
                if name not in files:
                    files[name] = LogFile(folder / name, offsets.get(name.removesuffix(".log"), 0))
                for piece in files[name].news(starts[name]):
                    yield piece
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
            elif isinstance(change.after, Allocation):
                self._note_source(change.after, change.before)

    def _note_source(self, allocation: Allocation, before: Record | None) -> None:
        """At each change of stage, in case the disk was full at the one before."""
        unchanged = isinstance(before, Allocation) and before.stage is allocation.stage
        if unchanged or allocation.stage in NOMINATED:
            return
        workload = self._cluster.state.workloads.get(allocation.workload)
        # Another server would not know what to mask in the log of a workload that has secrets.
        if workload and not workload.spec.secrets:
            self._sources.add(LogSource(allocation.id, workload.id, allocation.node))


def _numbers(workload: str, name: str) -> list[int]:
    """An allocation's attempt, serial and rank and, but for the first, its place in a replica."""
    return [int(part) for part in name.removeprefix(f"{workload}-").removesuffix(".log").split("-")]
