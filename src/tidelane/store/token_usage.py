"""The tokens that callers have used, by the quarter hour."""

import time
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import asdict
from sqlalchemy import BigInteger, Engine, delete, func, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite

from tidelane.model.protocol import Usage
from tidelane.model.team_views import TokenLine
from tidelane.model.units import DAY
from tidelane.store.schema import token_usage, usage_sources

COUNTS = ("requests", "input_tokens", "output_tokens", "estimated_requests")
KEEP_SOURCES_NS = 30 * DAY


def add_usage(database: Engine, usage: Usage, queues: Mapping[str, str]) -> bool:
    """False if this report was stored before. `queues` has the queue of each service."""
    now_ns, source = time.time_ns(), usage_sources.c.source == usage.source
    position = {"sequence": usage.sequence, "time_ns": now_ns}
    with database.begin() as connection:
        stored = connection.scalar(select(usage_sources.c.sequence).where(source))
        if stored is None:
            long_gone = usage_sources.c.time_ns < now_ns - KEEP_SOURCES_NS
            connection.execute(delete(usage_sources).where(long_gone))
            connection.execute(insert(usage_sources), {"source": usage.source, **position})
        elif stored < usage.sequence:
            connection.execute(update(usage_sources).where(source), position)
        else:
            return False
        dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
        new = dialect.insert(token_usage)
        added = new.on_conflict_do_update(
            index_elements=token_usage.primary_key.columns,
            set_={count: token_usage.c[count] + new.excluded[count] for count in COUNTS},
        )
        rows = [asdict(row) | {"queue": queues.get(row.service, "")} for row in usage.rows]
        connection.execute(added, rows)
    return True


def usage_between(
    database: Engine,
    start_ns: int,
    end_ns: int,
    by: Sequence[str],
    owner: str | None = None,
    queues: Collection[str] | None = None,
) -> list[TokenLine]:
    """Over the quarter hours that begin within the span, the largest first.

    `owner` and `queues` choose among the services.
    """
    columns = token_usage.c
    groups = [columns[name] for name in by]
    query = (
        select(*groups, *(func.sum(columns[count]).cast(BigInteger) for count in COUNTS))
        .where(columns.period_ns >= start_ns, columns.period_ns < end_ns)
        .group_by(*groups)
        .order_by(func.sum(columns.input_tokens + columns.output_tokens).desc(), *groups)
    )
    if owner:
        query = query.where(func.substr(columns.service, 1, len(owner) + 1) == f"{owner}/")
    if queues is not None:
        query = query.where(columns.queue.in_(queues))
    with database.connect() as connection:
        rows = connection.execute(query).all()
    return [TokenLine(**dict(zip((*by, *COUNTS), row, strict=True))) for row in rows]
