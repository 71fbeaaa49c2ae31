"""What the dashboard's pages of services show. None of this is public API."""

import asyncio
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from tidelane.core.queries import previous_version, revision_views, rollout_view
from tidelane.model.identity import Identity, Role
from tidelane.model.records import Workload
from tidelane.model.units import DAY
from tidelane.server.auth.roles import Viewer, owns
from tidelane.server.context import Context, Server
from tidelane.server.monitoring.service_figures import ServiceReport
from tidelane.server.monitoring.service_history import RINGS, ServiceWindow, key_of
from tidelane.server.names import natural_order
from tidelane.server.routes.keys import keys_seen_by
from tidelane.server.routes.rollouts import running_service
from tidelane.store.token_usage import usage_between

router = APIRouter(prefix="/dashboard/services", include_in_schema=False)

PAGE = 50
MAX_KEYS_SHOWN = 100


@router.get("")
async def page_of_services(
    server: Server,
    _: Viewer,
    window: ServiceWindow | None = None,
    text: Annotated[str, Query(max_length=200)] = "",
    page: Annotated[int, Query(ge=0, le=10**6)] = 0,
) -> Response:
    asked = _fitting(server, window), text.strip().lower(), page
    body = server.monitor.answer(("services", asked), lambda: _page(server, *asked))
    return Response(body, media_type="application/json")


@router.get("/{name:path}")
async def one_service(
    server: Server, caller: Viewer, name: str, window: ServiceWindow | None = None
) -> Response:
    service, span = running_service(server, caller, name), _fitting(server, window)
    history = server.monitor.answer((service.id, span), lambda: _history(server, service, span))
    may_act = owns(caller, service) and caller.role is not Role.VIEWER
    previous = previous_version(service)
    body = {
        "history": msgspec.Raw(history),
        "rollout": rollout_view(server.state, service),
        "revisions": revision_views(service, with_specs=False),
        "undo_to": None if previous is None else previous + 1,
        "may_act": may_act,
        "keys": await _keys(server, caller, service) if may_act else None,
    }
    return Response(msgspec.json.encode(body), media_type="application/json")


def _fitting(server: Context, window: ServiceWindow | None) -> ServiceWindow:
    fitting = server.monitor.history.fitting_window(time.time())
    return window or next(each for each in RINGS if each == fitting)


def _page(server: Context, window: ServiceWindow, needle: str, page: int) -> object:
    """By name, so that rows stay where they are."""
    state = server.state
    services = (state.workloads[id_] for id_ in state.services)
    found = [s for s in services if needle in f"{key_of(s)} {s.spec.queue}".lower()]
    found.sort(key=lambda service: (natural_order(service.name), service.owner))
    report = ServiceReport(server.monitor, server.cluster.engine, window, time.time())
    return {
        "window": window,
        "currency": server.billing.currency,
        "count": len(state.services),
        "rows": [report.figures(service) for service in found[page * PAGE : (page + 1) * PAGE]],
        "more": len(found) > (page + 1) * PAGE,
    }


def _history(server: Context, service: Workload, window: ServiceWindow) -> object:
    report = ServiceReport(server.monitor, server.cluster.engine, window, time.time())
    return {
        "window": window,
        "currency": server.billing.currency,
        "figures": report.figures(service),
        "series": report.series(service),
    }


async def _keys(server: Context, caller: Identity, service: Workload) -> object:
    """Those that open it, among those that the caller may list, with their use in the last day."""
    keys = keys_seen_by(server, caller, key_of(service))
    if not keys:
        return {"rows": [], "count": 0}
    now_ns, by = time.time_ns(), ("service", "user", "key")
    lines = await asyncio.to_thread(
        usage_between, server.database, now_ns - DAY, now_ns, by, service.owner
    )
    used = {(line.user, line.key): line for line in lines if line.service == key_of(service)}
    rows = [vars(key) | {"used": used.get((key.owner, key.name))} for key in keys[-MAX_KEYS_SHOWN:]]
    return {"rows": rows, "count": len(keys)}
