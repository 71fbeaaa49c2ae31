"""The fleet at a glance, now and over time."""

from fastapi import APIRouter, Response

from tidelane.model.idle_report import IdleReport
from tidelane.model.overview import Overview, Tide
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server
from tidelane.server.monitoring.history import Window
from tidelane.server.monitoring.idle_report import idle_report
from tidelane.server.monitoring.overview import overview_of, tide_of

router = APIRouter(prefix="/api/v1", tags=["overview"])


@router.get("/overview", response_model=Overview)
async def overview(server: Server, _: Viewer) -> Response:
    """What GPUs, nodes, services and jobs are doing. It is up to five seconds old."""
    monitor = server.monitor
    body = monitor.answer("overview", lambda: overview_of(monitor, server.state))
    return Response(body, media_type="application/json")


@router.get("/history", response_model=Tide)
async def history(server: Server, _: Viewer, window: Window | None = None) -> Response:
    """GPUs serving, training and idle over time, and what lending them has brought in."""
    monitor, currency = server.monitor, server.billing.currency
    body = monitor.answer(
        ("history", window), lambda: tide_of(monitor, server.state, currency, window)
    )
    return Response(body, media_type="application/json")


@router.get("/reports/idle", response_model=IdleReport)
async def idle_time(server: Server, _: Viewer, window: Window | None = None) -> Response:
    """The GPU time that was not goodput, by cause, each with the change that would win it back."""
    monitor, currency = server.monitor, server.billing.currency
    body = monitor.answer(("idle", window), lambda: idle_report(monitor, currency, window))
    return Response(body, media_type="application/json")
