"""Uploaded workdirs. They are in the database so that a standby server has them too."""

from collections.abc import Collection

from sqlalchemy import (
    ColumnElement,
    Engine,
    delete,
    func,
    insert,
    select,
    update,
)

from tidelane.store.schema import uploads

PART_BYTES = 1 << 20
"""Each part is a transaction of its own, so that a large upload never holds up the journal."""


class Uploads:
    """Part 0 is written last, so an upload that has it is whole."""

    def __init__(self, database: Engine) -> None:
        self._database = database

    def touch(self, owner: str, digest: str, now_ns: int) -> bool:
        """Returns whether it is there."""
        first = update(uploads).where(_is(owner, digest), uploads.c.part == 0)
        with self._database.begin() as connection:
            return bool(connection.execute(first.values(used_ns=now_ns)).rowcount)

    def write(self, owner: str, digest: str, part: int, data: bytes, now_ns: int) -> None:
        row = {"owner": owner, "digest": digest, "part": part, "used_ns": now_ns, "data": data}
        with self._database.begin() as connection:
            connection.execute(delete(uploads).where(_is(owner, digest), uploads.c.part == part))
            connection.execute(insert(uploads).values(row))

    def read(self, owner: str, digest: str, part: int) -> bytes | None:
        query = select(uploads.c.data).where(_is(owner, digest), uploads.c.part == part)
        with self._database.connect() as connection:
            data: bytes | None = connection.scalar(query)
        return data

    def forget_one(self, unused_since_ns: int, in_use: Collection[tuple[str, str | None]]) -> None:
        keys = uploads.c.owner, uploads.c.digest
        old = select(*keys).group_by(*keys).having(func.max(uploads.c.used_ns) < unused_since_ns)
        with self._database.begin() as connection:
            spent = next(
                (key for key in connection.execute(old).all() if tuple(key) not in in_use), None
            )
            if spent:
                connection.execute(delete(uploads).where(_is(*spent)))


def _is(owner: str, digest: str) -> ColumnElement[bool]:
    return (uploads.c.owner == owner) & (uploads.c.digest == digest)
