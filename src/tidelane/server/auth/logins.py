"""Logins through an identity provider, each with a token that stays the same while it lasts.

The server holds the refresh token and asks the provider again before each grant runs out. So no
client has to refresh, and a shell or a notebook outlives the provider's short-lived tokens.
"""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy.exc import SQLAlchemyError

from tidelane.model.errors import Forbidden, Refused, TidelaneError, Unauthenticated
from tidelane.model.identity import LOGIN_PREFIX, SERVER, Identity, digest
from tidelane.model.specs.access import OidcSpec
from tidelane.model.units import HOUR, NEVER, SECOND
from tidelane.server.auth.claims import identity_from
from tidelane.server.auth.oidc import OidcAuthenticator
from tidelane.server.auth.relying_party import Attempt, RelyingParty
from tidelane.server.cluster import Cluster
from tidelane.store.secrets import Secrets
from tidelane.store.tokens import Token, Witness

log = logging.getLogger(__name__)

CALLBACK_PATH = "/login/callback"
MAX_PER_USER = 100
IN_USE_NS = 12 * HOUR
"""For this long after a request a login is kept fresh, since gateways cannot refresh it."""
LOOK_EVERY_S = 1.0
REFRESHES_AT_ONCE = 20
RETRY_NS = 10 * SECOND
_ENDED = 'this login has ended. Run "tidelane login", or sign in again.'


class Login(msgspec.Struct):
    """Stored sealed, as a secret of the server that is named by the digest of its token."""

    provider: str
    issuer: str
    identity: Identity
    claims: dict[str, Any]
    refresh_token: str
    created_ns: int
    used_ns: int
    expires_ns: int
    """Until then the provider vouches for the claims."""
    refresh_ns: int


class Logins:
    def __init__(self, cluster: Cluster, oidc: OidcAuthenticator, store: Secrets, url: str) -> None:
        self._cluster, self._oidc, self._store, self._url = cluster, oidc, store, url
        self._by_digest: dict[str, Login] = {}
        self._refreshing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        for stored in store.listed(SERVER.user):
            with suppress(TidelaneError):  # It was sealed with another key.
                text = store.reveal(SERVER.user, stored.name)
                self._by_digest[stored.name] = msgspec.json.decode(text, type=Login)

    def providers(self) -> list[OidcSpec]:
        return [spec for spec in self._cluster.state.declared(OidcSpec) if spec.login]

    def party(self, spec: OidcSpec) -> RelyingParty:
        assert spec.login
        owner, name = (
            self._cluster.state.declarations[f"oidc/{spec.name}"].owner,
            spec.login.client_secret,
        )
        secret = self._store.reveal(owner, name) if name else None
        return RelyingParty(spec, spec.login.redirect_url or self._url + CALLBACK_PATH, secret)

    async def begin(self, spec: OidcSpec, attempt: Attempt, code: str) -> tuple[str, Token]:
        """Trade the provider's code for a login. Returns its token's text with it."""
        grant = await self.party(spec).redeem(attempt, code)
        claims = await self._oidc.claims_in(grant.id_token, spec)
        if claims.get("nonce") != attempt.nonce:
            raise Refused("this code belongs to another attempt to log in. Start again.")
        identity, now_ns = identity_from(spec, claims), time.time_ns()
        expires_ns = min(int(claims["exp"]) * SECOND, NEVER)
        login = Login(
            spec.name, spec.issuer, identity, claims, grant.refresh_token,
            now_ns, now_ns, expires_ns, _refresh_time(expires_ns),
        )  # fmt: skip
        own = [token for token in self.tokens() if token.identity.user == identity.user]
        for oldest in sorted(own, key=lambda token: -token.created_ns)[MAX_PER_USER - 1 :]:
            self._end(oldest.digest)
        key = digest(text := LOGIN_PREFIX + secrets.token_urlsafe(32))
        self._save(key, login)
        self._vouch(key, login)
        return text, self._token(key, login)

    async def identify(self, token: str) -> Identity:
        if not (login := self._by_digest.get(key := digest(token))):
            raise Unauthenticated(_ENDED)
        login.used_ns = time.time_ns()
        return self._oidc.vouched_for(key) or await self._renew(key, unless_good=True)

    def find(self, token: str) -> Token | None:
        login = self._by_digest.get(key := digest(token))
        return self._token(key, login) if login else None

    def tokens(self) -> list[Token]:
        return [self._token(key, login) for key, login in self._by_digest.items()]

    def revoke(self, wanted: Callable[[Token], bool], witness: Witness) -> list[Token]:
        revoked = list(filter(wanted, self.tokens()))
        for token in revoked:
            self._end(token.digest, witness)
        return revoked

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            due = (key for key, login in self._by_digest.items() if self._is_due(key, login))
            await asyncio.gather(*map(self._attend, list(islice(due, REFRESHES_AT_ONCE))))

    def _is_due(self, key: str, login: Login) -> bool:
        now_ns = time.time_ns()
        if self._ends_ns(login) <= now_ns:
            return True
        unknown = now_ns < login.expires_ns and not self._oidc.vouched_for(key)
        stale = bool(login.refresh_token) and login.refresh_ns <= now_ns
        return now_ns - login.used_ns < IN_USE_NS and (unknown or stale)

    async def _attend(self, key: str) -> None:
        try:
            with suppress(Unauthenticated, Forbidden):
                await self._renew(key, unless_good=False)
        except (TidelaneError, SQLAlchemyError) as error:
            log.warning("cannot refresh the login %s: %s", key[:12], error)
            if login := self._by_digest.get(key):
                login.refresh_ns = time.time_ns() + RETRY_NS

    async def _renew(self, key: str, unless_good: bool) -> Identity:
        """One at a time, since a provider may take a refresh token only once."""
        async with self._refreshing[key]:
            try:
                login, now_ns = self._by_digest.get(key), time.time_ns()
                if not (login and (spec := self._spec_of(login)) and now_ns < self._ends_ns(login)):
                    raise Unauthenticated(_ENDED)
                due_ns = login.expires_ns if unless_good else login.refresh_ns
                if login.refresh_token and due_ns <= now_ns:
                    login = await self._refreshed(key, login, spec)
                return self._vouch(key, login)
            except (Unauthenticated, Forbidden):
                self._end(key)
                raise

    async def _refreshed(self, key: str, login: Login, spec: OidcSpec) -> Login:
        party = self.party(spec)
        grant = await party.refresh(login.refresh_token)
        login.refresh_token = grant.refresh_token or login.refresh_token
        if grant.id_token:
            claims = await self._oidc.claims_in(grant.id_token, spec)
            expires_ns = min(int(claims["exp"]) * SECOND, NEVER)
        else:
            # Providers leave out a list that is empty, so the old groups must not show through.
            groups = (spec.groups_claim, spec.groups_claim.partition(".")[0])
            claims = {name: value for name, value in login.claims.items() if name not in groups}
            claims |= await party.user_info(grant.access_token)
            expires_ns = min(time.time_ns() + grant.expires_in * SECOND, NEVER)
        if key not in self._by_digest or claims.get("sub") != login.claims.get("sub"):
            raise Unauthenticated(_ENDED)
        refresh_ns = _refresh_time(expires_ns)
        self._save(
            key,
            login := replace(login, claims=claims, expires_ns=expires_ns, refresh_ns=refresh_ns),
        )
        return login

    def _vouch(self, key: str, login: Login) -> Identity:
        """By the spec as it is now."""
        if not (spec := self._spec_of(login)):
            raise Unauthenticated(_ENDED)
        login.identity = identity_from(spec, login.claims)
        self._oidc.remember(key, login.identity, min(login.expires_ns, self._ends_ns(login)))
        return login.identity

    def _spec_of(self, login: Login) -> OidcSpec | None:
        declared = self._cluster.state.declarations.get(f"oidc/{login.provider}")
        spec = declared.spec if declared else None
        return spec if isinstance(spec, OidcSpec) and spec.issuer == login.issuer else None

    def _ends_ns(self, login: Login) -> int:
        if not ((spec := self._spec_of(login)) and spec.login):
            return 0
        last_ns = NEVER if login.refresh_token else login.expires_ns
        return min(login.created_ns + spec.login.lifetime, last_ns)

    def _token(self, key: str, login: Login) -> Token:
        return Token(key, login.identity, login.created_ns, self._ends_ns(login))

    def _save(self, key: str, login: Login) -> None:
        self._store.put(SERVER.user, key, msgspec.json.encode(login).decode(), lambda _: None)
        self._by_digest[key] = login

    def _end(self, key: str, witness: Witness = lambda *_: None) -> None:
        if login := self._by_digest.get(key):
            token = self._token(key, login)
            self._store.remove(SERVER.user, key, lambda connection: witness(connection, [token]))
            del self._by_digest[key]
        self._refreshing.pop(key, None)
        self._oidc.forget(key)


def _refresh_time(expires_ns: int) -> int:
    """Halfway, which leaves time to try again."""
    return (time.time_ns() + expires_ns) // 2
