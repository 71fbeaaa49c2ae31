"""Receiving the outputs of jobs that have ended, and knowing which are still on their way."""

import asyncio
import time

from tidelane.model.changes import Decision
from tidelane.model.errors import NotFound, Refused
from tidelane.model.events import Event
from tidelane.model.records import Allocation
from tidelane.model.states import NOMINATED
from tidelane.server.cluster import Cluster
from tidelane.server.links.logs import Logs
from tidelane.store.output_files import OutputFiles

PATIENCE_S = 30.0
"""How long a node may send nothing before its outputs no longer count as on their way."""


class Outputs:
    def __init__(self, cluster: Cluster, logs: Logs, max_mib: int) -> None:
        self._cluster, self._logs, self.max_bytes = cluster, logs, max_mib << 20
        self._heard_s: dict[tuple[str, str], float] = {}
        """By job and allocation, for those that are expected. The longest silent comes first."""

    def files_of(self, job: str) -> OutputFiles:
        return OutputFiles(self._logs.folder / job)

    def expect(self, node: str | None, allocation: str) -> str:
        """Returns its job. `node` is the sender, or None for an admin."""
        source = self._logs.source_of(allocation)
        if source is None or node not in (None, source.node):
            raise NotFound("the server knows of no such work on this node.")
        self._hear(source.workload, allocation)
        return source.workload

    async def receive(
        self, node: str | None, allocation: str, offset: int, data: bytes, last: bool
    ) -> None:
        job = self.expect(node, allocation)
        if offset + len(data) > self.max_bytes:
            raise Refused(f"they are above the limit of {self.max_bytes >> 20}MiB.")
        await asyncio.to_thread(self.files_of(job).write, allocation, offset, data, last)
        if last:
            self._heard_s.pop((job, allocation), None)

    def are_on_their_way(self, job: str) -> bool:
        self._forget_silent()
        return any(job == expected for expected, _ in self._heard_s)

    def committed(self, _: list[Event], decision: Decision) -> None:
        """A job that was stopped gives up its GPUs first, and sends its outputs afterwards."""
        for change in decision.changes:
            ended = change.before if change.after is None else None
            if not isinstance(ended, Allocation) or ended.stage in NOMINATED:
                continue
            job = self._cluster.state.workloads.get(ended.workload)
            declared = job and not job.is_service and job.job.outputs
            if declared and not self.files_of(ended.workload).has(ended.id):
                self._hear(ended.workload, ended.id)

    def _hear(self, job: str, allocation: str) -> None:
        self._forget_silent()
        self._heard_s.pop((job, allocation), None)
        self._heard_s[job, allocation] = time.monotonic()

    def _forget_silent(self) -> None:
        while oldest := next(iter(self._heard_s), None):
            if time.monotonic() - self._heard_s[oldest] < PATIENCE_S:
                return
            del self._heard_s[oldest]
