"""Services' demand histories, in chunks of samples."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Engine, and_

from tidelane.store.schema import demand


class Chunk(NamedTuple):
    service: str
    """`owner/name`, so that a service that is cancelled and applied again keeps its history."""
    track: str
    number: int
    expires_ns: int
    samples: bytes


def load_chunks(database: Engine, service: str) -> list[Chunk]:
    query = demand.select().where(demand.c.service == service).order_by(demand.c.number)
    with database.connect() as connection:
        return [Chunk(*row) for row in connection.execute(query)]


def save_chunks(database: Engine, chunks: Sequence[Chunk], now_ns: int) -> None:
    with database.begin() as connection:
        for chunk in chunks:
            same = (demand.c[key] == getattr(chunk, key) for key in ("service", "track", "number"))
            connection.execute(demand.delete().where(and_(*same)))
        connection.execute(demand.insert(), [chunk._asdict() for chunk in chunks])
        connection.execute(demand.delete().where(demand.c.expires_ns < now_ns))
