"""The energy of each node, by the hour."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import (
    Engine,
    delete,
    func,
    insert,
    select,
)

from tidelane.store.schema import energy


class Use(NamedTuple):
    joules: float = 0
    saved_joules: float = 0
    on_s: float = 0
    off_s: float = 0


Uses = Mapping[tuple[str, str], Use]
"""By node and source."""


def add_use(database: Engine, hour_ns: int, uses: Uses) -> None:
    with database.begin() as connection:
        hour = energy.c.hour_ns == hour_ns
        known = {(r.node, r.source): r for r in connection.execute(select(energy).where(hour))}
        rows = [
            {"hour_ns": hour_ns, "node": node, "source": source}
            | {k: v + getattr(known.get((node, source)), k, 0) for k, v in use._asdict().items()}
            for (node, source), use in uses.items()
        ]
        rows += [row._asdict() for key, row in known.items() if key not in uses]
        connection.execute(delete(energy).where(hour))
        connection.execute(insert(energy), rows)


def use_between(database: Engine, from_ns: int, until_ns: int) -> dict[tuple[str, str], Use]:
    """Over the hours that begin within the span."""
    keys = energy.c.node, energy.c.source
    query = (
        select(*keys, *(func.sum(energy.c[field]) for field in Use._fields))
        .where(energy.c.hour_ns >= from_ns, energy.c.hour_ns < until_ns)
        .group_by(*keys)
    )
    with database.connect() as connection:
        return {(row[0], row[1]): Use(*map(float, row[2:])) for row in connection.execute(query)}
