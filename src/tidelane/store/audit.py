"""The audit log: who changed what, or tried to. Entries are only ever added."""

from collections.abc import Sequence

from sqlalchemy import Connection, Engine, insert, select

from tidelane.model.team_views import AuditEntry
from tidelane.model.units import SECOND
from tidelane.store.schema import audit

_TEXTS = ("user", "role", "action", "target", "outcome", "detail")

_INSERT = insert(audit)


def append_entries(connection: Connection, entries: Sequence[AuditEntry]) -> None:
    rows = [
        {"time_ns": int(entry.time * SECOND), **{name: getattr(entry, name) for name in _TEXTS}}
        for entry in entries
    ]
    if rows:
        connection.execute(_INSERT, rows)


def read_entries(
    database: Engine, user: str | None, target: str | None, since_ns: int, limit: int
) -> list[AuditEntry]:
    """The last `limit` that match, oldest first."""
    query = select(audit).where(audit.c.time_ns >= since_ns)
    if user:
        query = query.where(audit.c.user == user)
    if target:
        query = query.where(audit.c.target.contains(target, autoescape=True))
    with database.connect() as connection:
        rows = connection.execute(query.order_by(audit.c.position.desc()).limit(limit)).all()
    return [AuditEntry(row.time_ns / SECOND, *row[2:]) for row in reversed(rows)]
