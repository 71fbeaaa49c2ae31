"""Recording who has had each GPU. Who has one now, and since when, is in its allocation."""

import asyncio
import logging
import time

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.core.queries import NodeInfo
from tidelane.model.changes import Decision
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import STAGE_RESOURCES
from tidelane.model.units import DAY
from tidelane.server.cluster import Cluster
from tidelane.store.database import cause_of
from tidelane.store.gpu_spans import Span, add_spans, drop_oldest, last_ends

log = logging.getLogger(__name__)

KEPT_NS = 7 * DAY
MAX_SPANS = 500_000
DROP_EVERY_S = 30
DROPPED_AT_ONCE = 200


class GpuTimeline:
    def __init__(self, cluster: Cluster, database: Engine) -> None:
        self._cluster, self._database = cluster, database
        self.last_ends_ns: dict[str, int] = {}
        """By node, so that those which have left the fleet can still be listed."""

    def project(self, connection: Connection, now_ns: int, decision: Decision) -> None:
        """In the commit's own transaction, so that a crash leaves no hole."""
        left = [
            before
            for change in decision.changes
            if isinstance(before := change.before, Allocation) and _is_on_gpus(before)
            if before.since_ns < now_ns and not _goes_on(before, change.after)
        ]
        if not left:
            return
        workloads = self._cluster.state.workloads
        gone = {w.id: w for c in decision.changes if isinstance(w := c.before, Workload)}
        spans = (
            (each.node, _span(each, workloads.get(each.workload) or gone[each.workload], now_ns))
            for each in left
        )
        add_spans(connection, spans)
        self.last_ends_ns.update((each.node, now_ns) for each in left)

    def open_spans(self, info: NodeInfo, now_ns: int) -> list[Span]:
        workloads, here = self._cluster.state.workloads, info.allocations.values()
        return [_span(each, workloads[each.workload], now_ns) for each in here if _is_on_gpus(each)]

    async def run(self) -> None:
        stored = None
        while True:
            try:
                if stored is None:
                    stored = await asyncio.to_thread(last_ends, self._database)
                    self.last_ends_ns = stored | self.last_ends_ns
                await self.drop_old()
            except SQLAlchemyError as error:
                log.warning("cannot drop the old part of the GPUs' timeline: %s", cause_of(error))
            await asyncio.sleep(DROP_EVERY_S)

    async def drop_old(self) -> None:
        before_ns = time.time_ns() - KEPT_NS
        while drop_oldest(self._database, before_ns, MAX_SPANS, DROPPED_AT_ONCE) == DROPPED_AT_ONCE:
            await asyncio.sleep(0.01)
        self.last_ends_ns = {n: ns for n, ns in self.last_ends_ns.items() if ns >= before_ns}


def _is_on_gpus(allocation: Allocation) -> bool:
    return bool(allocation.devices) and STAGE_RESOURCES[allocation.stage].now.gpu_memory


def _goes_on(before: Allocation, after: object) -> bool:
    return isinstance(after, Allocation) and after.since_ns == before.since_ns


def _span(allocation: Allocation, workload: Workload, end_ns: int) -> Span:
    name = f"{workload.name}/{allocation.rank}" if workload.is_service else workload.name
    return Span(
        allocation.since_ns,
        end_ns,
        allocation.devices,
        workload.id,
        name,
        workload.is_service,
        allocation.stage,
        allocation.cause,
        bool(allocation.preempted_by),
    )
