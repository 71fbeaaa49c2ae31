"""The keys of callers. Only their digests are kept."""

import secrets
from collections.abc import Callable

from msgspec import convert
from msgspec.structs import asdict
from sqlalchemy import Connection, Engine, delete, insert, select

from tidelane.model.identity import digest
from tidelane.model.protocol import ApiKey
from tidelane.store.schema import api_keys

Witness = Callable[[Connection], None]
"""Called inside the transaction of the change."""


class ApiKeys:
    def __init__(self, database: Engine) -> None:
        self._database = database
        with database.connect() as connection:
            rows = connection.execute(select(api_keys)).all()
        self.by_digest = {row.digest: convert(row, ApiKey, from_attributes=True) for row in rows}

    def digest_of(self, owner: str, name: str) -> str | None:
        found = (d for d, key in self.by_digest.items() if (key.owner, key.name) == (owner, name))
        return next(found, None)

    def create(self, key: ApiKey, witness: Witness) -> str:
        # It begins as a token does, so that a gateway of any version keeps it from replicas.
        text = f"tl_key_{secrets.token_urlsafe(32)}"
        with self._database.begin() as connection:
            connection.execute(insert(api_keys), {"digest": digest(text), **asdict(key)})
            witness(connection)
        self.by_digest[digest(text)] = key
        return text

    def revoke(self, key_digest: str, witness: Witness) -> ApiKey:
        with self._database.begin() as connection:
            connection.execute(delete(api_keys).where(api_keys.c.digest == key_digest))
            witness(connection)
        return self.by_digest.pop(key_digest)
