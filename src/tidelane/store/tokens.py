"""Bearer tokens. Only their digests are kept."""

import secrets

from sqlalchemy import Column, Engine, String, Table, insert, select

from tidelane.model.identity import Identity, Role, digest
from tidelane.store.schema import metadata

tokens = Table(
    "tokens",
    metadata,
    Column("digest", String, primary_key=True),
    Column("user", String, nullable=False),
    Column("role", String, nullable=False),
)


class Tokens:
    def __init__(self, database: Engine) -> None:
        self._database = database
        with database.connect() as connection:
            rows = connection.execute(select(tokens))
            self.by_digest = {row.digest: Identity(row.user, Role(row.role)) for row in rows}

    def create(self, user: str, role: Role) -> str:
        token = f"tl_{secrets.token_urlsafe(32)}"
        with self._database.begin() as connection:
            connection.execute(insert(tokens).values(digest=digest(token), user=user, role=role))
        self.by_digest[digest(token)] = Identity(user, role)
        return token

    def identify(self, token: str) -> Identity | None:
        return self.by_digest.get(digest(token))
