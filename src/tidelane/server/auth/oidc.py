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
                    self.trouble = cause_of(error) or "it does not answer"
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
        spec, claims = await self._verify(token, self._cluster.state.declared(OidcSpec))
        identity = identity_from(spec, claims)
        self.remember(digest(token), identity, min(int(claims["exp"]) * SECOND, NEVER))
        return identity

    async def claims_in(self, token: str, spec: OidcSpec) -> dict[str, Any]:
        return (await self._verify(token, [spec]))[1]

    async def _verify(self, token: str, specs: list[OidcSpec]) -> tuple[OidcSpec, dict[str, Any]]:
        try:
            issuer = jwt.decode(token, options={"verify_signature": False}).get("iss")
            key_id = jwt.get_unverified_header(token).get("kid")
        except jwt.PyJWTError:
            raise Unauthenticated("the token is damaged. Sign in again.") from None
        keys = []
        if trusting := [spec for spec in specs if spec.issuer == issuer]:
            keys = await self._rings.setdefault(str(issuer), _KeyRing()).matching(
                str(issuer), key_id
            )
        cause = "its issuer or its key is not one that this server trusts"
        # A spec may have changed while the keys were fetched.
        for spec in (spec for spec in self._cluster.state.declared(OidcSpec) if spec in trusting):
            for key in keys:
                try:
                    return spec, _verified(token, key, spec)
                except (jwt.PyJWTError, TypeError) as error:
                    cause = str(error).lower()
        raise Unauthenticated(f"the OIDC token is not accepted: {cause}. Sign in again.")

    def remember(self, key: str, identity: Identity, expires_ns: int) -> None:
        """So that the token of this digest is verified once, and gateways take it too."""
        tokens = self._tokens
        good = [(known, each) for known, each in tokens.vouched.items() if not each.expired]
        tokens.vouched = dict(good[-MAX_REMEMBERED:])
        tokens.vouched[key] = Token(key, identity, time.time_ns(), expires_ns)
        self._gateways.refresh()

    def vouched_for(self, key: str) -> Identity | None:
        known = self._tokens.vouched.get(key)
        return known.identity if known and not known.expired else None

    def forget(self, key: str) -> None:
        if self._tokens.vouched.pop(key, None):
            self._gateways.refresh()

    def committed(self, _: list[Event], decision: Decision) -> None:
        if any(change.record.id.startswith("oidc/") for change in decision.changes):
            self._tokens.vouched.clear()
            self._gateways.refresh()


def cause_of(error: Exception) -> str:
    """Anybody can provoke this message, and a proxy's URL may hold a password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered with HTTP status {error.status}"
    return str(error)


async def describe_provider(session: aiohttp.ClientSession, issuer: str) -> dict[str, Any]:
    description = await _get(session, f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if description.get("issuer") != issuer:
        raise ValueError(f"it calls itself {description.get('issuer')}. Write that as issuer.")
    return description


async def _fetch_keys(issuer: str) -> list[jwt.PyJWK]:
    async with session_for(issuer, timeout_s=10) as session:
        url = str((await describe_provider(session, issuer)).get("jwks_uri"))
        return jwt.PyJWKSet.from_dict(await _get(session, url)).keys


async def _get(session: aiohttp.ClientSession, url: str) -> dict[str, Any]:
    async with session.get(check_secure(url), allow_redirects=False) as answer:
        answer.raise_for_status()
        if not isinstance(document := await answer.json(content_type=None), dict):
            raise ValueError(f"{url} holds no JSON object")
        return document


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
