"""The keys with which callers open services."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from tidelane.model.errors import NotFound, Problem, Refused
from tidelane.model.identity import Identity
from tidelane.model.protocol import ApiKey
from tidelane.model.specs.fields import Name, Nanoseconds, Texts
from tidelane.model.team_views import KeyView, NewKey
from tidelane.model.units import NEVER, SECOND
from tidelane.server.auth.audit import AuditItem, note_in
from tidelane.server.auth.roles import Member, check_owns
from tidelane.server.context import Context, Server
from tidelane.server.names import resolve_one
from tidelane.store.api_keys import Witness

router = APIRouter(prefix="/api/v1", tags=["identity"])

MAX_KEYS = 10_000
"""Of one user. Every gateway holds them all."""

Limit = Annotated[int, Field(ge=1, le=10**12, strict=True)] | None


class KeyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    services: Annotated[Texts, Field(min_length=1, max_length=256)]
    rpm: Limit = None
    tpm: Limit = None
    expires: Literal["never"] | Nanoseconds | None = None


@router.post("/keys")
async def create_key(server: Server, caller: Member, body: KeyRequest) -> NewKey:
    """A key for the caller's own services or, from an admin, for anyone's. It is shown once."""
    keys = server.caller_usage.keys
    if body.expires == 0:
        raise Refused(Problem('it is zero. Write a duration such as 30d, or "never".', "expires"))
    if keys.digest_of(caller.user, body.name):
        raise Refused(Problem("you have a key of this name. Revoke it, or choose another.", "name"))
    if sum(key.owner == caller.user for key in keys.by_digest.values()) >= MAX_KEYS:
        raise Refused(f"you are at the limit of {MAX_KEYS} keys. Revoke those that are not in use.")
    services = tuple(dict.fromkeys(_own_service(server, caller, name) for name in body.services))
    now_ns = time.time_ns()
    expires_ns = min(now_ns + body.expires, NEVER) if isinstance(body.expires, int) else NEVER
    key = ApiKey(caller.user, body.name, services, body.rpm, body.tpm, now_ns, expires_ns)
    text = keys.create(key, _noting(caller, "create key", key, "created"))
    _tell_gateways(server)
    return NewKey(**_view_fields(key), key=text)


@router.get("/keys")
async def list_keys(server: Server, caller: Member) -> list[KeyView]:
    """The caller's own or, for an admin, everyone's."""
    return keys_seen_by(server, caller)


@router.delete("/keys/{name}")
async def revoke_key(server: Server, caller: Member, name: str) -> KeyView:
    """An admin names another user's key as `owner:name`."""
    keys = server.caller_usage.keys
    owner, _, bare = name.rpartition(":")
    owner = owner or caller.user
    found = keys.digest_of(owner, bare) if caller.admin or owner == caller.user else None
    if found is None:
        raise NotFound(f'you have no key "{name.replace(":", "/")}". See "tidelane key list".')
    key = keys.revoke(found, _noting(caller, "revoke key", keys.by_digest[found], "revoked"))
    _tell_gateways(server)
    return KeyView(**_view_fields(key))


def keys_seen_by(server: Context, caller: Identity, service: str | None = None) -> list[KeyView]:
    """Oldest first. With a service's `owner/name`, only those that open it."""
    found = [
        key
        for key in server.caller_usage.keys.by_digest.values()
        if (caller.admin or key.owner == caller.user) and service in (None, *key.services)
    ]
    return [KeyView(**_view_fields(key)) for key in sorted(found, key=lambda key: key.created_ns)]


def _own_service(server: Context, caller: Identity, name: str) -> str:
    workload = resolve_one(server, caller, name)
    if not workload.is_service:
        raise Refused(Problem(f'"{name}" is a job. A key opens only services.', "services"))
    check_owns(caller, workload)
    return f"{workload.owner}/{workload.name}"


def _tell_gateways(server: Context) -> None:
    server.caller_usage.keys_changed()
    server.gateways.refresh()


def _noting(caller: Identity, action: str, key: ApiKey, outcome: str) -> Witness:
    item = AuditItem(f"key/{key.owner}/{key.name}", outcome, ", ".join(key.services))
    return lambda connection: note_in(connection, caller, action, [item])


def _view_fields(key: ApiKey) -> dict[str, Any]:
    return {
        "name": key.name,
        "owner": key.owner,
        "services": list(key.services),
        "rpm": key.rpm,
        "tpm": key.tpm,
        "created_at": key.created_ns / SECOND,
        "expires_at": None if key.expires_ns == NEVER else key.expires_ns / SECOND,
    }
