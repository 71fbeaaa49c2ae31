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
from tidelane.server.prometheus import Sample, query_now

log = logging.getLogger(__name__)


class DemandQueries:
    """A failed or partial answer never lowers the last value, so an outage scales nothing down."""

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
        answers = await asyncio.gather(*map(_sample, services))
        before, self._demands, logged = self._demands, {}, dict(self.errors)
        self.errors.clear()
        for service, (requests, warning) in zip(services, answers, strict=True):
            demand = None if requests is None else Demand(service.id, requests, requests)
            if warning:
                if logged.get(service.id) != warning:
                    log.warning("the demand of %s is not known: %s", service.name, warning)
                self.errors[service.id] = warning
                known = filter(None, (before.get(service.id), demand))
                demand = max(known, key=lambda each: each.peak, default=None)
            if demand:
                self._demands[service.id] = demand
        if self._demands or before:
            self._cluster.post(DemandSeen("prometheus", tuple(self._demands.values())))


async def _sample(service: Workload) -> Sample:
    try:
        sample = await query_now(service.service.demand_query or "")
    except TidelaneError as error:
        return Sample(None, str(error))
    if sample.value is None and not sample.warning:
        return Sample(None, "its demand_query matches no series.")
    return sample
