"""Who has had which GPUs: a row for each stage that an allocation has left."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, Engine, delete, func, select

from tidelane.model.states import Stage
from tidelane.store.database import insert_rows
from tidelane.store.schema import gpu_spans

_columns = gpu_spans.c


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """It is stored as a list, so a new field goes last and needs a default."""

    start_ns: int
    end_ns: int
    devices: tuple[int, ...]
    workload: str
    name: str
    """The workload's name, or `name/3` for a replica."""
    is_replica: bool
    stage: Stage
    cause: str = ""
    preempted: bool = False
    """In this stage it made room for other work."""


class NodeSpans(NamedTuple):
    spans: list[Span]
    """The latest first."""
    complete: bool


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Span).decode


def add_spans(connection: Connection, spans: Iterable[tuple[str, Span]]) -> None:
    rows: list[tuple[object, ...]] = [(node, span.end_ns, _encode(span)) for node, span in spans]
    insert_rows(connection, "gpu_spans (node, end_ns, span)", rows)


def spans_since(
    database: Engine, nodes: Iterable[str], from_ns: int, limit: int
) -> dict[str, NodeSpans]:
    """For each node, the latest of those that ended after a time."""
    latest = select(_columns.span).where(_columns.end_ns > from_ns).order_by(_columns.end_ns.desc())
    found = {}
    with database.connect() as connection:
        for node in nodes:
            rows = connection.scalars(latest.where(_columns.node == node).limit(limit + 1)).all()
            found[node] = NodeSpans([_decode(row) for row in rows[:limit]], len(rows) <= limit)
    return found


def last_ends(database: Engine) -> dict[str, int]:
    """When the latest span of each node ended."""
    query = select(_columns.node, func.max(_columns.end_ns)).group_by(_columns.node)
    with database.connect() as connection:
        return dict(connection.execute(query).tuples().all())


def drop_oldest(database: Engine, before_ns: int, keep: int, at_most: int) -> int:
    """Drop some of those that ended before a time or are not among the latest. Says how many."""
    oldest = select(_columns.position, _columns.end_ns).order_by(_columns.position).limit(at_most)
    with database.begin() as connection:
        surplus = (connection.scalar(select(func.max(_columns.position))) or 0) - keep
        due = [p for p, end_ns in connection.execute(oldest) if p <= surplus or end_ns < before_ns]
        if due:
            connection.execute(delete(gpu_spans).where(_columns.position.in_(due)))
    return len(due)
