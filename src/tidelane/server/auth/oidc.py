"""Tokens that an OpenID Connect provider signed, checked against the keys that it publishes."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import jwt

from tidelane.host.outbound import session_for
from tidelane.model.changes import Decision
from tidelane.model.errors import Unauthenticated, Unavailable
from tidelane.model.events import Event
from tidelane.model.identity import Identity, digest
from tidelane.model.specs.access import OidcSpec, check_secure
from tidelane.model.units import NEVER, SECOND
from tidelane.server.auth.claims import identity_from
from tidelane.server.cluster import Cluster
from tidelane.server.links.gateways import Gateways
from tidelane.store.tokens import Token, Tokens

# Only signatures by a private key: with HS256, anyone could sign with the public one.
ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)] + [
    "EdDSA"
]
KEYS_LAST_S = 600.0
MIN_REFETCH_S = 2.0
CLOCK_SKEW_S = 30
MAX_REMEMBERED = 10_000


@dataclass
class _KeyRing:
    keys: list[jwt.PyJWK] = field(default_factory=list)
    tried_s: float = -KEYS_LAST_S
    trouble: str = ""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def matching(self, issuer: str, key_id: str | None) -> list[jwt.PyJWK]:
        """Keys that were fetched once stay good while the provider is away."""
        async with self.lock:
            known = any(key.key_id == key_id for key in self.keys)
            if time.monotonic() - self.tried_s > (KEYS_LAST_S if known else MIN_REFETCH_S):
                try:
                    self.keys, self.trouble = await _fetch_keys(issuer), ""
                except (aiohttp.ClientError, OSError, ValueError, jwt.PyJWTError) as error:
                    self.trouble = _cause(error) or "it does not answer"
                self.tried_s = time.monotonic()
        keys = [key for key in self.keys if key_id in (None, key.key_id)]
        if self.trouble and not keys:
            raise Unavailable(f"cannot get the signing keys of {issuer}: {self.trouble}")
        return keys


class OidcAuthenticator:
    def __init__(self, cluster: Cluster, tokens: Tokens, gateways: Gateways) -> None:
        self._cluster, self._tokens, self._gateways = cluster, tokens, gateways
        self._rings: dict[str, _KeyRing] = {}

    async def identify(self, token: str) -> Identity:
        try:
            issuer = jwt.decode(token, options={"verify_signature": False}).get("iss")
            key_id = jwt.get_unverified_header(token).get("kid")
        except jwt.PyJWTError:
            raise Unauthenticated("the token is damaged. Sign in again.") from None
        keys = []
        if self._trusting(issuer):
            keys = await self._rings.setdefault(str(issuer), _KeyRing()).matching(
                str(issuer), key_id
            )
        cause = "its issuer or its key is not one that this server trusts"
        for spec in self._trusting(issuer):
            for key in keys:
                try:
                    claims = _verified(token, key, spec)
                except (jwt.PyJWTError, TypeError) as error:
                    cause = str(error).lower()
                else:
                    return self._remember(token, identity_from(spec, claims), int(claims["exp"]))
        raise Unauthenticated(f"the OIDC token is not accepted: {cause}. Sign in again.")

    def _trusting(self, issuer: object) -> list[OidcSpec]:
        return [spec for spec in self._cluster.state.declared(OidcSpec) if spec.issuer == issuer]

    def _remember(self, token: str, identity: Identity, expires_s: int) -> Identity:
        """So that a token is verified once, and gateways take it too."""
        tokens, key = self._tokens, digest(token)
        good = [(known, each) for known, each in tokens.vouched.items() if not each.expired]
        tokens.vouched = dict(good[-MAX_REMEMBERED:])
        tokens.vouched[key] = Token(key, identity, time.time_ns(), min(expires_s * SECOND, NEVER))
        self._gateways.refresh()
        return identity

    def committed(self, _: list[Event], decision: Decision) -> None:
        if any(change.record.id.startswith("oidc/") for change in decision.changes):
            self._tokens.vouched.clear()
            self._gateways.refresh()


def _cause(error: Exception) -> str:
    """Anybody can provoke this message, and a proxy's URL may hold a password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered with HTTP status {error.status}"
    return str(error)


async def _fetch_keys(issuer: str) -> list[jwt.PyJWK]:
    async with session_for(issuer, timeout_s=10) as session:

        async def get(url: str) -> dict[str, Any]:
            async with session.get(check_secure(url), allow_redirects=False) as answer:
                answer.raise_for_status()
                if not isinstance(document := await answer.json(content_type=None), dict):
                    raise ValueError(f"{url} holds no JSON object")
                return document

        description = await get(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
        if description.get("issuer") != issuer:
            raise ValueError(f"it calls itself {description.get('issuer')}. Write that as issuer.")
        return jwt.PyJWKSet.from_dict(await get(str(description.get("jwks_uri")))).keys


def _verified(token: str, key: jwt.PyJWK, spec: OidcSpec) -> dict[str, Any]:
    claims = jwt.decode(
        token,
        key.key,
        ALGORITHMS,
        audience=spec.audience,
        issuer=spec.issuer,
        leeway=CLOCK_SKEW_S,
        options={"require": ["exp"]},
    )
    if int(claims["exp"]) <= time.time():
        raise jwt.ExpiredSignatureError("it has expired")
    return claims
