"""The server as a client of an OpenID Connect provider: the code flow with PKCE, and refreshing."""

import base64
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from tidelane.host.outbound import session_for
from tidelane.model.errors import Unauthenticated, Unavailable
from tidelane.model.specs.access import OidcSpec, check_secure
from tidelane.server.auth.claims import GOOGLE
from tidelane.server.auth.oidc import cause_of, describe_provider

TIMEOUT_S = 10


class Grant(msgspec.Struct):
    """The answer of a provider's token endpoint."""

    access_token: str = ""
    id_token: str = ""
    refresh_token: str = ""
    expires_in: int = 3600
    error: str = ""
    error_description: str = ""


@dataclass(frozen=True)
class Attempt:
    """What ties a provider's answer to the request that asked for it."""

    state: str = field(default_factory=secrets.token_urlsafe)
    nonce: str = field(default_factory=secrets.token_urlsafe)
    verifier: str = field(default_factory=secrets.token_urlsafe)


class RelyingParty:
    def __init__(self, spec: OidcSpec, redirect_url: str, client_secret: str | None) -> None:
        self._spec, self._redirect_url, self._client_secret = spec, redirect_url, client_secret

    async def authorization_url(self, attempt: Attempt) -> str:
        assert self._spec.login
        async with self._provider() as (_, provider):
            endpoint = URL(check_secure(provider["authorization_endpoint"]))
        scopes = list(self._spec.login.scopes)
        if "offline_access" in provider.get("scopes_supported", ()):
            scopes.append("offline_access")
        challenge = base64.urlsafe_b64encode(hashlib.sha256(attempt.verifier.encode()).digest())
        query = {
            "response_type": "code",
            "client_id": self._spec.audience,
            "redirect_uri": self._redirect_url,
            "scope": " ".join(dict.fromkeys(("openid", *scopes))),
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": challenge.decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        if self._spec.issuer == GOOGLE:  # Its own way to ask for a refresh token.
            query |= {"access_type": "offline", "prompt": "consent"}
        return str(endpoint.update_query(query))

    async def redeem(self, attempt: Attempt, code: str) -> Grant:
        form = {"code": code, "redirect_uri": self._redirect_url, "code_verifier": attempt.verifier}
        return await self._grant({"grant_type": "authorization_code", **form})

    async def refresh(self, refresh_token: str) -> Grant:
        return await self._grant({"grant_type": "refresh_token", "refresh_token": refresh_token})

    async def user_info(self, access_token: str) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {access_token}"}
        async with self._provider() as (session, provider):
            url = check_secure(provider["userinfo_endpoint"])
            async with session.get(url, headers=headers, allow_redirects=False) as answer:
                answer.raise_for_status()
                return msgspec.json.decode(await answer.read(), type=dict[str, Any])

    async def _grant(self, form: dict[str, str]) -> Grant:
        client, secret, headers = self._spec.audience, self._client_secret, {}
        async with self._provider() as (session, provider):
            methods = provider.get("token_endpoint_auth_methods_supported")
            if secret and (not methods or "client_secret_basic" in methods):
                pair = f"{quote(client, safe='')}:{quote(secret, safe='')}"
                headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
            else:
                form |= {"client_id": client} | ({"client_secret": secret} if secret else {})
            url = check_secure(provider["token_endpoint"])
            async with session.post(
                url, data=form, headers=headers, allow_redirects=False
            ) as answer:
                if answer.status not in (400, 401):
                    answer.raise_for_status()
                grant = msgspec.json.decode(await answer.read(), type=Grant, strict=False)
        cause = f"{self._spec.issuer} refused: {grant.error_description or grant.error}"
        if grant.error == "invalid_grant":
            raise Unauthenticated(f"{cause.rstrip('.')}. Log in again.")
        if grant.error:  # The fault is not the user's, so it must not end their login.
            raise Unavailable(f"{cause.rstrip('.')}. Ask an admin to check oidc/{self._spec.name}.")
        return grant

    @asynccontextmanager
    async def _provider(self) -> AsyncIterator[tuple[aiohttp.ClientSession, dict[str, Any]]]:
        issuer = self._spec.issuer
        try:
            async with session_for(issuer, TIMEOUT_S) as session:
                yield session, await describe_provider(session, issuer)
        except KeyError as error:
            raise Unavailable(f"{issuer} has no {error.args[0]}, which a login needs.") from None
        except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError) as error:
            cause = cause_of(error) or "it does not answer"
            raise Unavailable(f"cannot reach the identity provider {issuer}: {cause}") from None
