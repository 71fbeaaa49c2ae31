"""Secrets go in, and no route gives them back."""

from typing import Annotated

from fastapi import APIRouter, Body

from tidelane.model.errors import Forbidden
from tidelane.model.identity import Identity
from tidelane.model.specs.fields import Name, Text
from tidelane.model.team_views import SecretView
from tidelane.server.auth.audit import AuditItem, note_in
from tidelane.server.auth.roles import Member
from tidelane.server.context import Server

router = APIRouter(prefix="/api/v1/secrets", tags=["identity"])


@router.get("")
async def secrets(server: Server, caller: Member) -> list[SecretView]:
    """The names of the caller's secrets or, for an admin, of everyone's."""
    return server.vault.secrets.listed(None if caller.admin else caller.user)


@router.put("/{name}", status_code=204)
async def set_secret(
    server: Server,
    caller: Member,
    name: Name,
    value: Annotated[Text, Body(embed=True, min_length=1)],
    user: Name | None = None,
) -> None:
    """Work that already runs keeps the value that it started with."""
    owner = _owner(caller, user)
    items = [AuditItem(f"secret/{owner}/{name}", "set")]
    server.vault.secrets.put(owner, name, value, lambda c: note_in(c, caller, "set secret", items))


@router.delete("/{name}", status_code=204)
async def delete_secret(
    server: Server, caller: Member, name: Name, user: Name | None = None
) -> None:
    owner = _owner(caller, user)
    items = [AuditItem(f"secret/{owner}/{name}", "deleted")]
    server.vault.secrets.remove(owner, name, lambda c: note_in(c, caller, "delete secret", items))


def _owner(caller: Identity, user: str | None) -> str:
    if user not in (None, caller.user) and not caller.admin:
        raise Forbidden(f"only an admin may change the secrets of {user}.")
    return user or caller.user
