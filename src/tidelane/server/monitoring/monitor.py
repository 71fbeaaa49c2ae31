"""The background pass, and the readings that it leaves for everyone."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from typing import Any

import msgspec
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.model.changes import Decision
from tidelane.model.events import DemandSeen, Event, Measured
from tidelane.model.records import Allocation
from tidelane.server.billing import Billing
from tidelane.server.cluster import Cluster
from tidelane.server.forecasts import Forecasts
from tidelane.server.links.usage import CallerUsage
from tidelane.server.monitoring.counters import Counters
from tidelane.server.monitoring.demand_outlook import DemandOutlook, demand_gpus
from tidelane.server.monitoring.gpu_sampler import GpuSample, GpuSampler
from tidelane.server.monitoring.history import History
from tidelane.server.monitoring.idle_time import IdleTime
from tidelane.server.monitoring.service_history import ServiceHistory
from tidelane.server.monitoring.workload_index import REMEMBERED_ENDINGS, WorkloadIndex
from tidelane.store.archive import Archive
from tidelane.store.database import cause_of
from tidelane.store.history import Period, load_handovers

log = logging.getLogger(__name__)

SLICE_S = 0.0003
"""How long the pass keeps the scheduler waiting, on a server that has time to spare."""
SHARE_OF_A_TURN = 0.1
"""Where others hold the loop for long, slices grow with them. Else the pass would never end."""
SHARE_OF_CPU = 0.02
MIN_REST_S, MAX_REST_S = 1.0, 5.0
MAX_SAMPLE_S = 60.0
"""A server that was frozen for longer does not know what the fleet did meanwhile."""
SAVE_EVERY_S = 60.0


class Monitor:
    def __init__(
        self,
        cluster: Cluster,
        database: Engine,
        archive: Archive,
        forecasts: Forecasts,
        billing: Billing,
        callers: CallerUsage,
    ) -> None:
        self._cluster = cluster
        self.history = History(database)
        self.services = ServiceHistory(database, callers.tokens)
        self.counters = Counters(load_handovers(database))
        self.workload_index = WorkloadIndex(cluster.state, archive.recent(REMEMBERED_ENDINGS)[::-1])
        self.outlook = DemandOutlook(forecasts.of)
        self.sample = GpuSample()
        self._beats_ns: dict[str, int] = {}
        self._sampler = GpuSampler(self._beats_ns, billing.price_of, self._paused)
        self._answers: dict[Hashable, bytes] = {}
        self._indexing = asyncio.Lock()
        self._sampled_s = time.monotonic()

    def answer(self, question: Hashable, work_out: Callable[[], object]) -> bytes:
        """JSON that is worked out once for each pass, however many ask."""
        if question not in self._answers:
            self._answers[question] = msgspec.json.encode(work_out())
        return self._answers[question]

    async def run(self) -> None:
        saved_s = time.monotonic()
        try:
            while True:
                try:
                    worked_s = await self.look()
                except Exception:
                    log.exception("cannot sample the fleet")
                    worked_s = MAX_REST_S
                if time.monotonic() - saved_s > SAVE_EVERY_S:
                    saved_s = time.monotonic()
                    self._save()
                await asyncio.sleep(min(max(worked_s / SHARE_OF_CPU, MIN_REST_S), MAX_REST_S))
        finally:
            self._save()

    async def update_index(self) -> float:
        """Bring `workload_index` up to the last commit. Returns the seconds of work."""
        async with self._indexing:
            if self.workload_index.state is not self._cluster.state:
                self.workload_index = WorkloadIndex(self._cluster.state, self.workload_index.ended)
            return await _in_slices(self.workload_index.catch_up())

    async def look(self) -> float:
        """One pass. Returns the seconds of work that it took."""
        worked_s = await self.update_index()
        state, sample = self._cluster.state, GpuSample()
        idle_time = IdleTime(sample, self._sampler.working)
        work = chain(
            self.outlook.renew(state, time.time_ns()),
            self._sampler.walk(state, sample),
            idle_time.walk(state),
        )
        worked_s += await _in_slices(work)
        self.sample, self._answers = sample, {}
        for node in self._beats_ns.keys() - state.nodes.keys():
            del self._beats_ns[node]
        before_s, self._sampled_s = self._sampled_s, time.monotonic()
        seconds = min(self._sampled_s - before_s, MAX_SAMPLE_S)
        self._sample(seconds, idle_time)
        services = self.services.add(self._cluster.engine, time.time(), seconds, idle_time.services)
        return worked_s + await _in_slices(services)

    def _sample(self, seconds: float, idle_time: IdleTime) -> None:
        state, gpus = self._cluster.state, self.sample.gpus.values()
        ahead = self.outlook.ahead(state, time.time_ns())
        rates: dict[str, Any] = vars(self.sample.use) | {
            "cost": sum(sums.hourly_cost for sums in gpus) / 3600,
            "demand": demand_gpus(state),
            "forecast": ahead[0].gpus if ahead else 0,
        }
        sample = Period(
            seconds=seconds,
            time=idle_time.over(seconds),
            peak=sum(sums.replicas for sums in gpus),
            **{name: rate * seconds for name, rate in rates.items()},
        )
        self.counters.close(state, sample, sum(sums.busy for sums in gpus) * seconds)
        self.history.add(time.time(), sample)

    def _save(self) -> None:
        try:
            self.history.save(list(self.counters.latest.values()))
            self.services.save()
        except SQLAlchemyError as error:
            log.warning("cannot save the fleet's history: %s", cause_of(error))

    def committed(self, events: list[Event], decision: Decision) -> None:
        state = self._cluster.state
        self.counters.steps.observe(self._cluster.last_step_s)
        for event in events:
            if isinstance(event, Measured):
                self._beats_ns[event.node] = state.now
                self.workload_index.note_heartbeat(event)
            elif isinstance(event, DemandSeen):
                self.counters.demand(event)
                self.services.note(state, event)
        self.workload_index.note(decision.changes)
        for entry in decision.timeline:
            self.counters.count(state, entry)

    def _paused(self, allocation: Allocation, count: int, took_s: float) -> None:
        job = self._cluster.state.workloads[allocation.workload]
        reason = f"a replica on {allocation.node} had requests"
        self.counters.hand_over(time.time(), "pause", job, reason, count, took_s)


async def _in_slices(work: Iterator[None]) -> float:
    worked_s, slice_s, began_s = 0.0, SLICE_S, time.perf_counter()
    for _ in work:
        if (paused_s := time.perf_counter()) - began_s > slice_s:
            worked_s += paused_s - began_s
            await asyncio.sleep(0)
            began_s = time.perf_counter()
            slice_s = max(SLICE_S, (began_s - paused_s) * SHARE_OF_A_TURN)
    return worked_s + time.perf_counter() - began_s
