"""Whose a token is."""

from tidelane.model.errors import Unauthenticated
from tidelane.model.identity import LOGIN_PREFIX, Identity
from tidelane.server.auth.logins import Logins
from tidelane.server.auth.oidc import OidcAuthenticator
from tidelane.store.tokens import Tokens


async def authenticate(
    tokens: Tokens, oidc: OidcAuthenticator, logins: Logins, token: str
) -> Identity:
    if not token:
        raise Unauthenticated('there is no token. Send "Authorization: Bearer TOKEN".')
    if token.startswith(LOGIN_PREFIX):
        return await logins.identify(token)
    known = tokens.find(token)
    if known and known.expired:
        raise Unauthenticated(
            "the token has expired. Ask an admin for a new one, or sign in again."
        )
    if known:
        return known.identity
    if token.count(".") == 2:
        return await oidc.identify(token)
    raise Unauthenticated("the token is not known to this server. Ask an admin for a new one.")
