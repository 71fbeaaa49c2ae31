"""Issuing tokens."""

from fastapi import APIRouter
from pydantic import BaseModel

from tidelane.model.identity import Role
from tidelane.model.specs.fields import Name
from tidelane.server.auth import Admin
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1/tokens", tags=["identity"])


class TokenRequest(BaseModel):
    user: Name
    role: Role = Role.MEMBER


class NewToken(TokenRequest):
    token: str


@router.post("")
async def create(server: Server, _: Admin, body: TokenRequest) -> NewToken:
    """The token is shown this once. For the role `agent`, the user is the node's name."""
    token = server.tokens.create(body.user, body.role)
    server.gateways.refresh()
    return NewToken(user=body.user, role=body.role, token=token)
