"""Following the demand of services that do their own routing."""

import asyncio
import logging

from tidelane.model.errors import TidelaneError
from tidelane.model.events import DemandSeen
from tidelane.model.forecasts import SAMPLE_NS
from tidelane.model.records import Workload
from tidelane.model.reports import Demand
from tidelane.model.units import SECOND
from tidelane.server.cluster import Cluster
from tidelane.server.prometheus import query_now

log = logging.getLogger(__name__)


class DemandQueries:
    """A query that fails leaves the last value in force, so that an outage scales nothing down."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._demands: dict[str, Demand] = {}
        self.errors: dict[str, str] = {}
        """By service, why its last query failed."""

    async def run(self) -> None:
        while True:
            state = self._cluster.state
            services = [state.workloads[id_] for id_ in state.services]
            services = [service for service in services if service.service.demand_query]
            await self._poll(services)
            await asyncio.sleep(SAMPLE_NS / SECOND if services else 1)

    async def _poll(self, services: list[Workload]) -> None:
        answers = await asyncio.gather(*map(_demand, services))
        before, self._demands, logged = self._demands, {}, dict(self.errors)
        self.errors.clear()
        for service, answer in zip(services, answers, strict=True):
            if isinstance(answer, Demand):
                self._demands[service.id] = answer
                continue
            if logged.get(service.id) != answer:
                log.warning("no demand for %s: %s", service.name, answer)
            self.errors[service.id] = answer
            if service.id in before:
                self._demands[service.id] = before[service.id]
        if self._demands or before:
            self._cluster.post(DemandSeen("prometheus", tuple(self._demands.values())))


async def _demand(service: Workload) -> Demand | str:
    try:
        requests = await query_now(service.service.demand_query or "")
    except TidelaneError as error:
        return str(error)
    if requests is None:
        return "its demand_query matches no series."
    return Demand(service.id, requests, requests)
