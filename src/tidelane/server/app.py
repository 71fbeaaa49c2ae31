"""The ASGI app: its routes, and errors in one form."""

from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic_core import ErrorDetails
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

import tidelane
from tidelane.formats.yaml_tree import MAX_DEPTH
from tidelane.model import errors
from tidelane.model.specs.parsing import cause_in_words
from tidelane.server.auth.rate_limits import RequestLimits, requests_per_s
from tidelane.server.auth.roles import Viewer
from tidelane.server.auth.streams import interruptible_reads
from tidelane.server.context import Context
from tidelane.server.routes import (
    costs,
    dashboard,
    datasets,
    editing,
    energy,
    forecasts,
    health,
    hosting,
    interactive,
    keys,
    links,
    login,
    nodes,
    outputs,
    overview,
    policies,
    pools,
    queues,
    reservations,
    rightsizing,
    rollouts,
    search,
    secrets,
    service_pages,
    slurm,
    specs,
    timeline_page,
    tokens,
    uploads,
    workloads,
)
from tidelane.store.database import cause_of

ROUTERS = (
    costs.router,
    dashboard.router,
    editing.router,
    energy.router,
    forecasts.router,
    health.router,
    hosting.router,
    interactive.router,
    keys.router,
    links.router,
    login.router,
    nodes.router,
    outputs.router,
    overview.router,
    policies.router,
    pools.router,
    queues.router,
    datasets.router,
    reservations.router,
    rightsizing.router,
    rollouts.router,
    search.router,
    secrets.router,
    service_pages.router,
    slurm.router,
    specs.router,
    timeline_page.router,
    tokens.router,
    uploads.router,
    workloads.router,
)

_STATUS: dict[type[Exception], int] = {
    errors.Refused: 422,
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Unavailable: 503,
}


def make_app(context: Context) -> FastAPI:
    app = FastAPI(title="Tidelane", version=tidelane.__version__, openapi_url=None)
    app.state.context = context
    app.add_middleware(interruptible_reads)
    app.add_middleware(RequestLimits, per_s=requests_per_s(), streamed=f"{uploads.router.prefix}/")
    for router in ROUTERS:
        app.include_router(router)

    @app.get("/api/v1/openapi.json", include_in_schema=False)
    async def openapi(_: Viewer) -> dict[str, Any]:
        schemes = {"token": {"type": "http", "scheme": "bearer"}}
        description = app.openapi()
        description["components"]["securitySchemes"] = schemes
        return description | {"security": [{"token": []}]}

    for kind in (errors.TidelaneError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)
    app.add_exception_handler(OperationalError, _explain)
    return app


async def _explain(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error.__cause__, RecursionError):
        error = errors.Refused(f"the body nests past the limit of {MAX_DEPTH}. Flatten it.")
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        error = errors.Refused(*map(_problem, error.errors()))
    if isinstance(error, OperationalError):
        error = errors.Unavailable(f"the server cannot use its database: {cause_of(error)}.")
    body: dict[str, Any] = {"error": str(error)}
    if isinstance(error, errors.Refused):
        body["problems"] = [asdict(problem) for problem in error.problems]
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    return JSONResponse(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def _problem(error: ErrorDetails) -> errors.Problem:
    """Its place begins with "body" or "query", which is said only where there is no field."""
    field = ".".join(part for part in error["loc"][1:] if isinstance(part, str))
    return errors.Problem(cause_in_words(error), field or str(error["loc"][0]))
