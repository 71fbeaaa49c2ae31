"""Every route names the roles that may call it, by taking one of the identities below."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from tidelane.model.errors import Forbidden
from tidelane.model.identity import PEOPLE, Identity, Role, bearer_token
from tidelane.model.records import Workload
from tidelane.server.auth.authentication import authenticate
from tidelane.server.context import Context


def token_of(connection: HTTPConnection) -> str:
    return bearer_token(connection.headers.get("authorization", ""))


async def identify(connection: HTTPConnection) -> Identity:
    context: Context = connection.app.state.context
    token = token_of(connection)
    caller = await authenticate(context.tokens, context.oidc, context.logins, token)
    context.streams.add(connection, token, caller)
    return caller


class Needs:
    """Checks the caller's role, and sees to it that a change reaches the audit log."""

    def __init__(self, *roles: Role) -> None:
        self.roles = roles

    async def __call__(self, connection: HTTPConnection) -> AsyncIterator[Identity]:
        caller = await identify(connection)
        if connection.scope.get("method", "GET") in ("GET", "HEAD"):
            yield self.checked(caller)
            return
        action = connection.scope["endpoint"].__name__.replace("_", " ")
        target = connection.scope["path"].removeprefix("/api/v1/")
        context: Context = connection.app.state.context
        with context.audit.request(caller, action, target):
            yield self.checked(caller)

    def checked(self, caller: Identity) -> Identity:
        if caller.role not in self.roles:
            raise Forbidden(f"this needs the role {self.roles[0]}, and yours is {caller.role}.")
        return caller


# With the scope of the function, the audit entry is written before the answer goes out.
Viewer = Annotated[Identity, Depends(Needs(*PEOPLE), scope="function")]
Member = Annotated[Identity, Depends(Needs(Role.MEMBER, Role.ADMIN), scope="function")]
Admin = Annotated[Identity, Depends(Needs(Role.ADMIN), scope="function")]
Joiner = Annotated[Identity, Depends(Needs(Role.JOIN), scope="function")]


def owns(caller: Identity, workload: Workload) -> bool:
    return caller.admin or caller.user == workload.owner


def check_owns(caller: Identity, workload: Workload) -> None:
    if not owns(caller, workload):
        raise Forbidden(f"{workload.name} belongs to {workload.owner}. Ask them, or an admin.")
