"""Following the demand of services that do their own routing."""

import asyncio
import logging

from tidelane.model.errors import TidelaneError
from tidelane.model.events import DemandSeen
from tidelane.model.forecasts import SAMPLE_NS
from tidelane.model.records import Workload
from tidelane.model.reports import Demand
from tidelane.model.units import SECOND
from tidelane.server.context import Context
from tidelane.server.controllers import Controller
from tidelane.server.forecasts import Forecasts

log = logging.getLogger(__name__)


def begin(context: Context) -> Controller:
    return _follow(context)


async def _follow(context: Context) -> None:
    """A query that fails leaves the last value in force, so that an outage sheds no replica."""
    last: dict[str, Demand] = {}
    troubles = context.part(Forecasts).troubles
    while True:
        services = [context.state.workloads[id_] for id_ in context.state.services]
        services = [service for service in services if service.service.demand_query]
        answers = await asyncio.gather(*map(_demand, services))
        before, last, logged = last, {}, dict(troubles)
        troubles.clear()
        for service, answer in zip(services, answers, strict=True):
            if isinstance(answer, Demand):
                last[service.id] = answer
                continue
            if logged.get(service.id) != answer:
                log.warning("no demand for %s: %s", service.name, answer)
            troubles[service.id] = answer
            if service.id in before:
                last[service.id] = before[service.id]
        if last or before:
            context.cluster.post(DemandSeen("prometheus", tuple(last.values())))
        await asyncio.sleep(SAMPLE_NS / SECOND if services else 1)


async def _demand(service: Workload) -> Demand | str:
    from tidelane.server.prometheus import query_now

    try:
        requests = await query_now(service.service.demand_query or "")
    except TidelaneError as error:
        return str(error)
    if requests is None:
        return "its demand_query matches no series."
    return Demand(service.id, requests, requests)
