"""The energy that nodes have used."""

import time
from datetime import UTC

from fastapi import APIRouter

from tidelane.model.calendar import parse_moment, period_around
from tidelane.model.errors import Refused
from tidelane.model.fleet_views import EnergyView
from tidelane.model.units import NEVER
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1", tags=["accounting"])

JOULES_PER_KWH = 3.6e6


@router.get("/reports/energy")
async def energy(
    server: Server, _: Viewer, start: str | None = None, end: str | None = None
) -> list[EnergyView]:
    """By node and by where the figure comes from, in whole hours. The default is this month."""
    try:
        month_ns = period_around(time.time_ns(), "month", UTC)[0]
        from_ns = parse_moment(start, UTC) if start else month_ns
        until_ns = parse_moment(end, UTC) if end else NEVER
    except ValueError as error:
        raise Refused(str(error)) from None
    return [
        EnergyView(
            node,
            source,
            None if source == "unknown" else use.joules / JOULES_PER_KWH,
            use.saved_joules / JOULES_PER_KWH,
            use.on_s / 3600,
            use.off_s / 3600,
        )
        for (node, source), use in sorted(server.energy.read(from_ns, until_ns).items())
    ]
