"""Pools and their machines."""

from fastapi import APIRouter
from pydantic import BaseModel

from tidelane.core.queries import declared_pool, pool_views
from tidelane.model.errors import Refused
from tidelane.model.fleet_views import PoolView
from tidelane.model.specs.fields import Name
from tidelane.model.units import HOUR
from tidelane.server.auth.roles import Admin, Viewer
from tidelane.server.auth.tickets import issue_ticket
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1", tags=["pools"])


@router.get("/pools")
async def pools(server: Server, _: Viewer) -> list[PoolView]:
    return pool_views(server.state)


class Invitation(BaseModel):
    node: Name
    pool: str = ""


@router.post("/tickets")
async def invite(server: Server, _: Admin, body: Invitation) -> dict[str, str]:
    """A ticket with which one machine can join as this node, once and within an hour."""
    pool = declared_pool(server.state, body.pool)
    if body.pool and not pool:
        raise Refused(f'there is no pool "{body.pool}". Apply it first.')
    if pool and pool.borrows:
        raise Refused(
            f'the pool "{pool.name}" runs work only on nodes that it gets from {pool.provider}. '
            "Name a hosts pool, or none."
        )
    ticket = issue_ticket(server.tokens, server.url, body.node, body.pool, HOUR)
    return {"node": body.node, "ticket": ticket}
