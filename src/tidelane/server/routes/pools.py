"""Pools and their machines."""

from fastapi import APIRouter

from tidelane.core.fleet.status import pool_views
from tidelane.model.fleet_views import PoolView
from tidelane.server.auth import Viewer
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1", tags=["pools"])


@router.get("/pools")
async def pools(server: Server, _: Viewer) -> list[PoolView]:
    return pool_views(server.state)
