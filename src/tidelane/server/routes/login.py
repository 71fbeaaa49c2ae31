"""Logging in through an identity provider, for the command and for the dashboard alike.

The browser brings the provider's code back to whoever began the login, who alone can redeem it.
"""

from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Body, Response
from fastapi.responses import PlainTextResponse, RedirectResponse
from pydantic import Field

from tidelane.model.errors import Refused
from tidelane.model.specs.access import OidcSpec
from tidelane.model.team_views import NewToken
from tidelane.server.auth.audit import AuditItem
from tidelane.server.auth.login_attempts import PendingLogin
from tidelane.server.auth.logins import CALLBACK_PATH
from tidelane.server.context import Context, Server
from tidelane.server.routes.tokens import view_fields

router = APIRouter(include_in_schema=False)

Port = Annotated[int, Field(ge=1024, le=65535)]
Word = Annotated[str, Body(max_length=8192)]
_PRIVATE = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@router.get("/api/v1/login")
async def providers(server: Server) -> list[str]:
    return [spec.name for spec in server.logins.providers()]


@router.post("/api/v1/login/start")
async def start(
    server: Server,
    provider: Word,
    back_to: Annotated[Port | Literal["dashboard", "screen"], Body()],
) -> dict[str, str]:
    pending = PendingLogin(provider, back_to)
    url = await server.logins.party(_provider(server, provider)).authorization_url(pending.attempt)
    server.login_attempts.add(pending)
    return {"url": url, "state": pending.attempt.state, "handle": pending.handle}


@router.get(CALLBACK_PATH)
async def callback(
    server: Server, state: str = "", code: str = "", error: str = "", error_description: str = ""
) -> Response:
    back_to = server.login_attempts.find(state).back_to
    error = error_description or error or ("" if code else "it sent no code")
    answer = urlencode({"state": state, "code": code, "error": error})
    if back_to == "screen":
        advice = 'Paste this into the "tidelane login" that you started. Give it to nobody else.'
        text = f"The provider refused: {error}" if error else f"{advice}\n\n{code}\n"
        return PlainTextResponse(text, headers=_PRIVATE)
    place = "../#" if back_to == "dashboard" else f"http://127.0.0.1:{back_to}/?"
    return RedirectResponse(place + answer, 303, _PRIVATE)


@router.post("/api/v1/login/finish")
async def finish(server: Server, state: Word, handle: Word, code: Word) -> NewToken:
    pending = server.login_attempts.take(state, handle)
    spec = _provider(server, pending.provider)
    text, token = await server.logins.begin(spec, pending.attempt, code)
    made = AuditItem(f"token/{token.id}", "created", f"through oidc/{spec.name}")
    server.audit.note(token.identity, "login", [made])
    return NewToken(**view_fields(token), token=text)


def _provider(server: Context, name: str) -> OidcSpec:
    offered = {spec.name: spec for spec in server.logins.providers()}
    if name not in offered:
        raise Refused(
            f'no provider "{name}" offers a login. There are: {", ".join(offered) or "none"}.'
        )
    return offered[name]
