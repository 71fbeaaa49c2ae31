"""The measured use of workloads, for a month after their last sample."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import (
    Engine,
    bindparam,
    delete,
    insert,
    select,
)

from tidelane.accounting.use import Use
from tidelane.model.units import DAY
from tidelane.store.schema import uses

KEEP_NS = 31 * DAY


def save_uses(database: Engine, saved: Sequence[Use], now_ns: int) -> None:
    encode = msgspec.msgpack.encode
    rows = [
        {"workload": u.id, "last_ns": u.last_ns, "ended": u.ended, "figures": encode(u)}
        for u in saved
    ]
    earlier = delete(uses).where(uses.c.workload == bindparam("id"))
    with database.begin() as connection:
        connection.execute(earlier, [{"id": use.id} for use in saved])
        connection.execute(insert(uses), rows)
        connection.execute(delete(uses).where(uses.c.last_ns < now_ns - KEEP_NS))


def read_uses(
    database: Engine, ended: bool, since_ns: int = 0, most: int | None = None
) -> list[Use]:
    query = select(uses.c.figures).where(uses.c.ended == ended, uses.c.last_ns >= since_ns)
    with database.connect() as connection:
        rows = connection.scalars(query.order_by(uses.c.last_ns.desc()).limit(most))
        return [msgspec.msgpack.decode(row, type=Use) for row in rows]
