"""Every route names the roles that may call it, by taking one of the identities below."""

from typing import Annotated

from fastapi import Depends
from fastapi.requests import HTTPConnection

from tidelane.model.errors import Forbidden, Unauthenticated
from tidelane.model.identity import Identity, Role, bearer_token
from tidelane.model.records import Workload
from tidelane.server.context import Context


async def identify(connection: HTTPConnection) -> Identity:
    context: Context = connection.app.state.context
    token = bearer_token(connection.headers.get("authorization", ""))
    if not token:
        raise Unauthenticated('there is no token. Send "Authorization: Bearer TOKEN".')
    if identity := context.tokens.identify(token):
        return identity
    raise Unauthenticated("the token is not known to this server. Ask an admin for a new one.")


class Needs:
    def __init__(self, *roles: Role) -> None:
        self.roles = roles

    async def __call__(self, connection: HTTPConnection) -> Identity:
        caller = await identify(connection)
        if caller.role not in self.roles:
            raise Forbidden(f"this needs the role {self.roles[0]}, and yours is {caller.role}.")
        return caller


Viewer = Annotated[Identity, Depends(Needs(Role.VIEWER, Role.MEMBER, Role.ADMIN))]
Member = Annotated[Identity, Depends(Needs(Role.MEMBER, Role.ADMIN))]
Admin = Annotated[Identity, Depends(Needs(Role.ADMIN))]


def owns(caller: Identity, workload: Workload) -> bool:
    return caller.admin or caller.user == workload.owner


def check_owns(caller: Identity, workload: Workload) -> None:
    if not owns(caller, workload):
        raise Forbidden(f"{workload.name} belongs to {workload.owner}. Ask them, or an admin.")
