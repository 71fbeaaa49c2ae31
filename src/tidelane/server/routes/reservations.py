"""Advance reservations and maintenance windows. They are made and removed as specs."""

from fastapi import APIRouter

from tidelane.core.queries import reservation_views
from tidelane.model.reservations import ReservationView
from tidelane.server.auth.roles import Viewer
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1/reservations", tags=["reservations"])


@router.get("")
async def reservations(server: Server, _: Viewer) -> list[ReservationView]:
    """In the order in which they begin."""
    return reservation_views(server.state)
