"""Who is calling, their tokens, and the log of what they did."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection

from tidelane.model.errors import NotFound, Problem, Refused
from tidelane.model.events import TokensRevoked
from tidelane.model.identity import GROUP_MARK, PEOPLE, Identity, Role
from tidelane.model.specs.fields import Name, Nanoseconds, Texts
from tidelane.model.team_views import AuditEntry, Caller, NewToken, TokenView
from tidelane.model.units import DAY, NEVER, SECOND
from tidelane.policy.permissions import open_queues
from tidelane.server.auth.audit import AuditItem, note_in
from tidelane.server.auth.roles import Admin, Joiner, Viewer, token_of
from tidelane.server.context import Context, Server
from tidelane.store.audit import read_entries
from tidelane.store.tokens import JOIN_LIFETIME_NS, Token, Witness

router = APIRouter(prefix="/api/v1", tags=["identity"])

_LIFETIMES_NS = {**dict.fromkeys(PEOPLE, 90 * DAY), Role.JOIN: JOIN_LIFETIME_NS}
Filter = Annotated[str | None, Query(pattern=r"^[^\x00]*$")]


class TokenRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    user: Name
    role: Role = Role.MEMBER
    groups: Texts = ()
    expires: Literal["never"] | Nanoseconds | None = None


@router.get("/whoami")
async def whoami(server: Server, caller: Viewer, request: Request) -> Caller:
    token = server.logins.find(token_of(request)) or server.tokens.find(token_of(request))
    queues = [] if caller.role is Role.VIEWER else open_queues(server.state, caller)
    expires_at = view_fields(token)["expires_at"] if token else None
    return Caller(caller.user, caller.role, list(caller.groups), queues, expires_at)


@router.post("/tokens")
async def create_token(server: Server, caller: Admin, body: TokenRequest) -> NewToken:
    """The token is shown this once. For the roles `agent` and `join`, the user is a node's name.

    By default a person's token lasts 90 days, a join token 30 minutes, and others until revoked.
    """
    if body.expires == 0:
        raise Refused(Problem('it is zero. Write a duration such as 30d, or "never".', "expires"))
    wanted_ns = NEVER if isinstance(body.expires, str) else body.expires
    lifetime_ns = wanted_ns or _LIFETIMES_NS.get(body.role, NEVER)
    witness = _noting(caller, "create token", "created")
    groups = tuple(group.removeprefix(GROUP_MARK) for group in body.groups)
    text = server.tokens.create(body.user, body.role, lifetime_ns, groups, witness)
    server.gateways.refresh()
    return _new(server, text)


@router.post("/tokens/join")
async def join(server: Server, caller: Joiner, request: Request) -> NewToken:
    """Spend a join token on the token of its node's agent."""
    return _new(server, server.tokens.redeem(token_of(request), _noting(caller, "join", "created")))


@router.get("/tokens")
async def tokens(server: Server, caller: Viewer) -> list[TokenView]:
    """The caller's own or, for an admin, everyone's."""
    every = (*server.tokens.by_digest.values(), *server.logins.tokens())
    found = sorted(every, key=lambda token: token.created_ns)
    return [TokenView(**view_fields(token)) for token in found if _manages(caller, token)]


@router.delete("/tokens/{name}")
async def revoke_token(server: Server, caller: Viewer, name: str) -> list[TokenView]:
    """Revoke the token of that id, or every token of the user or node of that name."""

    def wanted(token: Token) -> bool:
        return name in (token.id, token.identity.user) and _manages(caller, token)

    witness = _noting(caller, "revoke token", "revoked")
    # The jobs go first, so that a failure leaves a request that can be repeated.
    events = [TokensRevoked(user) for user in server.owners.left_without_tokens(wanted)]
    for event in events:
        await server.cluster.ask(event)
    revoked = server.tokens.revoke(wanted, witness) + server.logins.revoke(wanted, witness)
    for event in events:
        await server.cluster.ask(event)  # For the jobs that were submitted meanwhile.
    if not revoked:
        vouched = (token for token in server.tokens.vouched.values() if _manages(caller, token))
        if any(token.identity.user == name for token in vouched):
            raise Refused(
                f"the token of {name} is from single sign-on, and holds until it expires. "
                "Disable the user at the provider, or change the oidc spec."
            )
        raise NotFound(f'no token has the id or user "{name}". See "tidelane token list".')
    server.gateways.refresh()
    await server.streams.close_lapsed()
    return [TokenView(**view_fields(token)) for token in revoked]


@router.get("/audit")
async def audit(
    server: Server,
    _: Admin,
    user: Filter = None,
    target: Filter = None,
    since: Annotated[float, Query(ge=0, le=NEVER // SECOND)] = 0,
    limit: Annotated[int, Query(ge=1, le=100_000)] = 200,
) -> list[AuditEntry]:
    """The last `limit` entries, oldest first. `target` may be any part of one."""
    return read_entries(server.database, user, target, int(since * SECOND), limit)


def _manages(caller: Identity, token: Token) -> bool:
    """A user's lesser token does not reach their greater ones."""
    lesser = PEOPLE[: PEOPLE.index(caller.role) + 1]
    return caller.admin or (token.identity.user == caller.user and token.identity.role in lesser)


def _new(server: Context, text: str) -> NewToken:
    token = server.tokens.find(text)
    assert token
    return NewToken(**view_fields(token), token=text)


def view_fields(token: Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "user": token.identity.user,
        "role": token.identity.role,
        "groups": list(token.identity.groups),
        "created_at": token.created_ns / SECOND,
        "expires_at": None if token.expires_ns == NEVER else token.expires_ns / SECOND,
    }


def _noting(caller: Identity, action: str, outcome: str) -> Witness:
    def witness(connection: Connection, tokens: list[Token]) -> None:
        items = [
            AuditItem(f"token/{token.id}", outcome, _holder(token.identity)) for token in tokens
        ]
        note_in(connection, caller, action, items)

    return witness


def _holder(who: Identity) -> str:
    """Groups open queues and grants, so they are part of what was given."""
    return f"{who.role} {who.user}" + (f" in {', '.join(who.groups)}" if who.groups else "")
