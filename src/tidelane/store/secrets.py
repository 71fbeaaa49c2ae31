"""Users' secrets, sealed with a key that the database and its backups do not hold."""

import hashlib
import os
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    delete,
    insert,
    select,
)

from tidelane.host.home import write_private
from tidelane.model.errors import NotFound, TidelaneError
from tidelane.model.identity import SERVER
from tidelane.model.team_views import SecretView
from tidelane.model.units import SECOND
from tidelane.store.schema import secrets

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_VARIABLE = "TIDELANE_SECRET_KEY"
MIN_KEY = 32
_NONCE_BYTES = 12

Witness = Callable[[Connection], None]
"""Called inside the transaction of a change."""


class Secrets:
    def __init__(self, database: Engine, key_file: Path) -> None:
        self._database, self._key_file = database, key_file

    def put(self, owner: str, name: str, value: str, witness: Witness) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, value.encode(), f"{owner}/{name}".encode())
        row = {"owner": owner, "name": name, "sealed": sealed, "updated_ns": time.time_ns()}
        with self._database.begin() as connection:
            connection.execute(delete(secrets).where(_is(owner, name)))
            connection.execute(insert(secrets), row)
            witness(connection)

    def reveal(self, owner: str, name: str) -> str:
        from cryptography.exceptions import InvalidTag

        with self._database.connect() as connection:
            sealed = connection.scalar(select(secrets.c.sealed).where(_is(owner, name)))
        if sealed is None:
            raise NotFound(f'{owner} has no secret "{name}". Run "tidelane secret set {name}".')
        nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return self._cipher.decrypt(nonce, rest, f"{owner}/{name}".encode()).decode()
        except InvalidTag:
            raise TidelaneError(
                f'the secret "{name}" was sealed with another key. Give every server the same '
                f"{KEY_VARIABLE}, or set the secret again."
            ) from None

    def remove(self, owner: str, name: str, witness: Witness) -> None:
        with self._database.begin() as connection:
            if not connection.execute(delete(secrets).where(_is(owner, name))).rowcount:
                raise NotFound(f'{owner} has no secret "{name}". See "tidelane secret list".')
            witness(connection)

    def listed(self, owner: str | None) -> list[SecretView]:
        """Without an owner, those of every user. The server's own are not among them."""
        query = select(secrets.c.name, secrets.c.owner, secrets.c.updated_ns)
        query = (
            query.where(secrets.c.owner == owner)
            if owner
            else query.where(secrets.c.owner != SERVER.user)
        )
        with self._database.connect() as connection:
            rows = connection.execute(query.order_by(secrets.c.owner, secrets.c.name))
            return [SecretView(name, whose, at_ns / SECOND) for name, whose, at_ns in rows]

    @cached_property
    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            if not (key := os.environ.get(KEY_VARIABLE, "")):
                if not self._key_file.exists():
                    write_private(self._key_file, token_hex(32).encode())
                key = self._key_file.read_text()
        except OSError as error:
            raise TidelaneError(f"cannot use {self._key_file}: {error.strerror}.") from None
        if len(key := key.strip()) < MIN_KEY:
            raise TidelaneError(
                f"the server's key for secrets is under {MIN_KEY} characters. "
                f'Set {KEY_VARIABLE} to the output of "openssl rand -hex 32".'
            )
        return AESGCM(hashlib.sha256(key.encode()).digest())


def _is(owner: str, name: str) -> ColumnElement[bool]:
    return (secrets.c.owner == owner) & (secrets.c.name == name)
