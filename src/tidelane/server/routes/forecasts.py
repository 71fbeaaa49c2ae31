"""A service's forecast, and the history that it is made from."""

import time
from typing import Annotated, Self

from fastapi import APIRouter
from pydantic import BaseModel, Field, model_validator

from tidelane.forecast.forecaster import KEPT_NS, STEP_NS
from tidelane.model.errors import Refused
from tidelane.model.forecasts import ForecastView, Snapshot
from tidelane.model.identity import Identity
from tidelane.model.records import Workload
from tidelane.model.units import SECOND
from tidelane.server.auth.roles import Admin, Member, Viewer, check_owns
from tidelane.server.context import Context, Server
from tidelane.server.names import resolve_one
from tidelane.server.prometheus import query_range
from tidelane.server.scenario_export import snapshot_of

router = APIRouter(prefix="/api/v1", tags=["forecasts"])

Amount = Annotated[float, Field(ge=0, le=1e15)]


class Seed(BaseModel):
    points: Annotated[list[tuple[Amount, Amount]], Field(max_length=1_000_000)] = []
    """Seconds since 1970, and requests in hand."""
    query: str = ""
    """PromQL, in place of the points."""
    peak_replicas: Annotated[float, Field(gt=0, le=100_000)] | None = None
    """Scales a series in any other unit, so that its peak needs this many replicas."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.points) == bool(self.query):
            raise ValueError("give either points or a query.")
        return self


@router.get("/workloads/{name}/forecast")
async def forecast(server: Server, caller: Viewer, name: str) -> ForecastView:
    return await server.forecasts.view(_service(server, caller, name))


@router.post("/workloads/{name}/history", status_code=204)
async def seed_history(server: Server, caller: Member, name: str, seed: Seed) -> None:
    """Add earlier demand. It replaces what is on record for the same times."""
    check_owns(caller, service := _service(server, caller, name))
    now_s = time.time()
    from_s, points = now_s - KEPT_NS / SECOND, dict(seed.points)
    if seed.query and not (
        points := await query_range(seed.query, from_s, now_s, STEP_NS / SECOND)
    ):
        raise Refused("the query matches no series. Try it in Prometheus first.")
    if not (times_s := sorted(time_s for time_s in points if from_s <= time_s <= now_s + 60)):
        raise Refused("no point is from the last 35 days. Give times in seconds since 1970.")
    requests = [points[time_s] for time_s in times_s]
    if seed.peak_replicas:
        scale = seed.peak_replicas * service.service.concurrency / (max(requests) or 1)
        requests = [each * scale for each in requests]
    server.forecasts.seed(service, times_s, requests)


@router.get("/snapshot")
async def snapshot(server: Server, _: Admin) -> Snapshot:
    """The cluster as a scenario for the simulator, with each service's last day of demand."""
    return snapshot_of(server)


def _service(server: Context, caller: Identity, name: str) -> Workload:
    workload = resolve_one(server, caller, name)
    if not workload.is_service:
        raise Refused(f"{workload.name} is a job, and only a service has a forecast.")
    if workload.outcome:
        raise Refused(f"{workload.name} has ended. Apply it again to go on with its history.")
    return workload
