"""Bearer tokens. Only their digests are kept."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import (
    Connection,
    Engine,
    delete,
    insert,
    select,
)

from tidelane.model.errors import Unauthenticated
from tidelane.model.identity import Identity, Role, digest
from tidelane.model.units import DAY, MINUTE, NEVER
from tidelane.store.schema import tokens

JOIN_LIFETIME_NS = 30 * MINUTE
KEEP_EXPIRED_NS = 7 * DAY
"""For this long, whoever sends an expired token is told so."""


@dataclass(frozen=True)
class Token:
    digest: str
    identity: Identity
    created_ns: int
    expires_ns: int

    @property
    def id(self) -> str:
        return self.digest[:12]

    @property
    def expired(self) -> bool:
        return self.expires_ns <= time.time_ns()


Witness = Callable[[Connection, list[Token]], None]
"""Called inside the transaction, with the token that it makes or else those that it revokes."""


class Tokens:
    def __init__(self, database: Engine) -> None:
        self._database = database
        with database.connect() as connection:
            self.by_digest = {
                row.digest: Token(
                    row.digest,
                    Identity(row.user, Role(row.role), tuple(row.groups)),
                    row.created_ns,
                    row.expires_ns,
                )
                for row in connection.execute(select(tokens))
            }
        self.vouched: dict[str, Token] = {}
        """Tokens that an identity provider signed, by digest. They are never stored."""

    def find(self, token: str) -> Token | None:
        key = digest(token)
        return self.by_digest.get(key) or self.vouched.get(key)

    def identify(self, token: str) -> Identity | None:
        found = self.find(token)
        return found.identity if found and not found.expired else None

    def create(
        self,
        user: str,
        role: Role,
        lifetime_ns: int = NEVER,
        groups: tuple[str, ...] = (),
        witness: Witness | None = None,
    ) -> str:
        long_ago_ns = time.time_ns() - KEEP_EXPIRED_NS
        stale = [token for token in self.by_digest.values() if token.expires_ns < long_ago_ns]
        return self._issue(Identity(user, role, groups), lifetime_ns, stale, witness)

    def create_join(self, node: str, lifetime_ns: int = JOIN_LIFETIME_NS) -> str:
        """A token that is safe to put in boot data, since it is soon spent or expired."""
        return self.create(node, Role.JOIN, lifetime_ns)

    def redeem(self, join_token: str, witness: Witness | None = None) -> str:
        """Spend a join token on the token of its node's agent."""
        spent = self.find(join_token)
        if spent is None or spent.expired or spent.identity.role is not Role.JOIN:
            raise Unauthenticated("the join token is spent or expired. Ask an admin for a new one.")
        return self._issue(Identity(spent.identity.user, Role.AGENT), NEVER, [spent], witness)

    def revoke(
        self, wanted: Callable[[Token], bool], witness: Witness | None = None
    ) -> list[Token]:
        revoked = list(filter(wanted, self.by_digest.values()))
        if revoked:
            self._swap(revoked, None, witness)
        return revoked

    def revoke_node(self, node: str) -> None:
        """For a machine that was given back: its tokens must not outlive it."""
        roles = (Role.AGENT, Role.JOIN)
        self.revoke(lambda token: token.identity.user == node and token.identity.role in roles)

    def _issue(
        self,
        identity: Identity,
        lifetime_ns: int,
        in_place_of: list[Token],
        witness: Witness | None,
    ) -> str:
        text, now_ns = f"tl_{secrets.token_urlsafe(32)}", time.time_ns()
        expires_ns = min(now_ns + lifetime_ns, NEVER)
        self._swap(in_place_of, Token(digest(text), identity, now_ns, expires_ns), witness)
        return text

    def _swap(self, old: list[Token], new: Token | None, witness: Witness | None) -> None:
        with self._database.begin() as connection:
            for token in old:
                connection.execute(delete(tokens).where(tokens.c.digest == token.digest))
            if new:
                times = {"created_ns": new.created_ns, "expires_ns": new.expires_ns}
                connection.execute(
                    insert(tokens), {"digest": new.digest, **vars(new.identity), **times}
                )
            if witness:
                witness(connection, [new] if new else old)
        for token in old:
            del self.by_digest[token.digest]
        if new:
            self.by_digest[new.digest] = new
