"""Keeping each service's demand history, and telling the core what to expect."""

import asyncio
import logging
import time
from collections.abc import Mapping
from math import ceil
from typing import NamedTuple

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.core.queries import can_sleep, replicas_now, replicas_wanted, scaling_of
from tidelane.forecast.forecaster import NEW_NODE_NS, STEP_NS, Forecaster
from tidelane.forecast.outline import Outline, outline
from tidelane.forecast.track import CHUNK
from tidelane.host.daemon import woken
from tidelane.model.changes import Decision
from tidelane.model.events import DemandSeen, Event
from tidelane.model.forecasts import SAMPLE_NS, ForecastView, Lead
from tidelane.model.records import Workload
from tidelane.model.units import SECOND
from tidelane.server.cluster import Cluster
from tidelane.store.database import cause_of
from tidelane.store.demand import Chunk, load_chunks, save_chunks

log = logging.getLogger(__name__)

SAVED_EVERY_NS = 15 * SECOND


class _CachedOutline(NamedTuple):
    slot: int
    task: asyncio.Task[Outline]


class Forecasts:
    def __init__(self, cluster: Cluster, database: Engine, query_errors: Mapping[str, str]) -> None:
        """`query_errors` has, by service, why its `demand_query` is failing."""
        self._cluster, self._database, self._query_errors = cluster, database, query_errors
        self._by_service: dict[str, Forecaster] = {}
        self._outlines: dict[str, _CachedOutline] = {}
        self._due = asyncio.Event()

    def of(self, service: Workload) -> Forecaster:
        if service.id not in self._by_service:
            forecaster = Forecaster()
            for chunk in load_chunks(self._database, _key(service)):
                forecaster.tracks[chunk.track].restore(chunk.number, chunk.samples)
            self._by_service[service.id] = forecaster
        return self._by_service[service.id]

    def seed(self, service: Workload, times_s: list[float], requests: list[float]) -> None:
        self.of(service).seed(time.time_ns(), times_s, requests)
        self._outlines.pop(service.id, None)
        self._save()
        self._due.set()

    async def view(self, service: Workload) -> ForecastView:
        now_ns, concurrency = time.time_ns(), service.service.concurrency
        cached = self._outlines.get(service.id)
        if cached is None or cached.slot != now_ns // STEP_NS:
            peaks = self.of(service).peaks.before(now_ns) / concurrency
            task = asyncio.create_task(asyncio.to_thread(outline, peaks, now_ns))
            cached = self._outlines[service.id] = _CachedOutline(now_ns // STEP_NS, task)
        engine = self._cluster.engine
        scaling, demand = scaling_of(engine, service), replicas_now(engine.state, service)
        serving = min(ceil(demand), scaling.awake)
        leads = [
            Lead(way, lead_ns / SECOND, replicas)
            for way, lead_ns, replicas in (
                ("wake", scaling.wake_ns, replicas_wanted(engine, service)),
                ("cold start", scaling.start_ns, scaling.wanted_in_all),
                ("new node", NEW_NODE_NS, replicas_wanted(engine, service, NEW_NODE_NS)),
            )
            if way != "wake" or can_sleep(service.service)
        ]
        counts = serving, scaling.awake - serving, scaling.asleep
        found = await asyncio.shield(cached.task)
        trouble = self._query_errors.get(service.id, "")
        return ForecastView(
            service.name, demand, *counts, leads=leads, trouble=trouble, **found._asdict()
        )

    async def run(self) -> None:
        saved_ns = time.time_ns()
        while True:
            try:
                await self._renew()
                if time.time_ns() >= saved_ns + SAVED_EVERY_NS:
                    saved_ns = time.time_ns()
                    self._save()
            except SQLAlchemyError as error:
                log.warning("cannot keep the history of demand: %s", cause_of(error))
            await woken(self._due, (SAMPLE_NS - time.time_ns() % SAMPLE_NS) / SECOND + 0.001)

    async def _renew(self) -> None:
        for ended in self._by_service.keys() - self._cluster.state.services.keys():
            del self._by_service[ended]
            self._outlines.pop(ended, None)
        for id_ in list(self._cluster.state.services):
            state, now_ns = self._cluster.state, time.time_ns()
            if id_ in state.services:
                forecaster = self.of(service := state.workloads[id_])
                forecaster.observe(now_ns, state.demand.requests(id_))
                if forecaster.due_ns <= now_ns:
                    scaling = scaling_of(self._cluster.engine, service)
                    forecast = forecaster.forecast(
                        now_ns, service, scaling.wake_ns, scaling.start_ns
                    )
                    self._cluster.post(forecast)
                    await asyncio.sleep(0.01)  # Others get their turn between two updates.

    def _save(self) -> None:
        chunks = [
            Chunk(_key(service), name, n, ((n + 1) * CHUNK + track.length) * track.step_ns, samples)
            for id_, forecaster in self._by_service.items()
            if (service := self._cluster.state.workloads.get(id_))
            for name, track in forecaster.tracks.items()
            for n, samples in track.take_unsaved()
        ]
        if chunks:
            save_chunks(self._database, chunks, time.time_ns())

    def committed(self, events: list[Event], decision: Decision) -> None:
        state = self._cluster.state
        for event in events:
            for demand in event.demands if isinstance(event, DemandSeen) else ():
                if forecaster := self._by_service.get(demand.service):
                    forecaster.observe(state.now, state.demand.requests(demand.service))
        for change in decision.changes:
            before, after = change.before, change.after
            spec = before.spec if isinstance(before, Workload) else None
            if isinstance(after, Workload) and after.is_service and after.spec is not spec:
                self._renew_soon(after.id)

    def _renew_soon(self, service: str) -> None:
        if forecaster := self._by_service.get(service):
            forecaster.due_ns = 0
        self._due.set()

    def renew_all(self) -> None:
        for service in self._by_service:
            self._renew_soon(service)


def _key(service: Workload) -> str:
    return f"{service.owner}/{service.name}"
