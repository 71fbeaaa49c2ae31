"""Where a pool's agents and gateways trade their Kubernetes identity for a token."""

from typing import Annotated

from fastapi import APIRouter, Header

from tidelane.model.errors import Unauthenticated, Unavailable
from tidelane.model.identity import bearer_token
from tidelane.server.auth.audit import AuditItem
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1", include_in_schema=False)


@router.post("/pools/{pool}/join")
async def join(
    server: Server, pool: str, authorization: Annotated[str, Header()] = ""
) -> dict[str, str]:
    """A DaemonSet's pods are all alike, so they cannot each be handed the token of their node."""
    if (credential := bearer_token(authorization)).count(".") != 2:
        raise Unauthenticated('send a service account\'s token as "Authorization: Bearer TOKEN".')
    if not (host := server.hosting.hosts.get(pool)):
        raise Unavailable(f'there is no kubernetes pool "{pool}" yet. Apply its spec.')
    who = await host.vouch(credential)
    server.tokens.revoke(lambda token: token.identity == who)
    token = server.tokens.create(who.user, who.role)
    server.audit.note(who, "join", [AuditItem(f"pool/{pool}", "joined", f"{who.role} {who.user}")])
    return {"token": token}
