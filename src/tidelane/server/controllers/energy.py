"""Adding up what nodes draw."""

import asyncio
import logging
import time
from operator import add

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from tidelane.core.queries import draws
from tidelane.model.errors import TidelaneError
from tidelane.model.units import HOUR, MINUTE, SECOND
from tidelane.server.cluster import Cluster
from tidelane.store.energy import Use, add_use, use_between

log = logging.getLogger(__name__)

SAMPLE_EVERY_S = 2.0
NODES_PER_S = 100
"""A large fleet is sampled less often."""
SAVE_EVERY_NS = MINUTE


class EnergyMeter:
    def __init__(self, cluster: Cluster, database: Engine) -> None:
        self._cluster, self._database = cluster, database
        self._unsaved: dict[tuple[str, str], Use] = {}
        self._sampled_ns = self._saved_ns = time.time_ns()
        self._counters_mj: dict[str, int] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(max(SAMPLE_EVERY_S, len(self._cluster.state.nodes) / NODES_PER_S))
            self._sample()
            if self._sampled_ns >= self._saved_ns + SAVE_EVERY_NS:
                try:
                    self._save()
                except (SQLAlchemyError, TidelaneError):
                    log.warning("cannot record energy just now")

    def read(self, from_ns: int, until_ns: int) -> dict[tuple[str, str], Use]:
        self._sample()
        from_ns -= from_ns % HOUR
        uses = use_between(self._database, from_ns, until_ns)
        if from_ns <= self._unsaved_hour_ns < until_ns:
            for key, use in self._unsaved.items():
                uses[key] = Use(*map(add, uses.get(key, Use()), use))
        return uses

    @property
    def _unsaved_hour_ns(self) -> int:
        return self._saved_ns - self._saved_ns % HOUR

    def _sample(self) -> None:
        now_ns, state, counters = time.time_ns(), self._cluster.state, {}
        span_s, self._sampled_ns = max(now_ns - self._sampled_ns, 0) / SECOND, now_ns
        for node, draw in draws(state).items():
            joules = draw.watts * span_s
            # The driver's counter misses nothing between samples. It starts anew with the driver.
            loads = state.device_loads.get(node, ())
            if draw.source == "nvml" and all(load.energy_mj is not None for load in loads):
                counters[node] = total_mj = sum(load.energy_mj or 0 for load in loads)
                if total_mj >= self._counters_mj.get(node, total_mj + 1):
                    joules = (total_mj - self._counters_mj[node]) / 1000
            use = Use(joules, draw.saved_watts * span_s, span_s * (not draw.off), span_s * draw.off)
            key = node, draw.source
            self._unsaved[key] = Use(*map(add, self._unsaved.get(key, Use()), use))
        self._counters_mj = counters

    def _save(self) -> None:
        if self._unsaved:
            add_use(self._database, self._unsaved_hour_ns, self._unsaved)
        self._unsaved, self._saved_ns = {}, self._sampled_ns
