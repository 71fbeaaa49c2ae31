"""Finished workloads and every timeline. They are read on demand and never loaded whole."""

from sqlalchemy import Connection, Engine, Executable, bindparam, select

from tidelane.model.changes import Decision, TimelineEvent
from tidelane.model.records import Workload
from tidelane.store.codec import Decoder, encode
from tidelane.store.schema import archive, notices

_decode_workload = Decoder(Workload)
_decode_notice = Decoder(TimelineEvent)

_RECORDS = select(archive.c.record)
_BY_ID = _RECORDS.where((archive.c.id == bindparam("id")) | (archive.c.array_id == bindparam("id")))
_BY_NAME = (
    _RECORDS.where(archive.c.owner == bindparam("owner"), archive.c.name == bindparam("name"))
    .order_by(archive.c.submitted_ns.desc())
    .limit(1)
)


def archive_finished(connection: Connection, now_ns: int, decision: Decision) -> None:
    finished = (
        after
        for change in decision.changes
        if isinstance(after := change.after, Workload) and after.finished_ns is not None
        if not isinstance(change.before, Workload) or change.before.finished_ns is None
    )
    _insert(
        connection,
        "archive (id, owner, name, array_id, submitted_ns, finished_ns, record)",
        [
            (w.id, w.owner, w.spec.name, w.array, w.submitted_ns, w.finished_ns, encode(w))
            for w in finished
        ],
    )
    _insert(
        connection,
        "notices (workload, time_ns, notice)",
        [(notice.workload, now_ns, encode(notice)) for notice in decision.timeline],
    )


def _insert(connection: Connection, into: str, rows: list[tuple[object, ...]]) -> None:
    """Straight to the driver, since SQLAlchemy takes longer over a row than the database does."""
    if rows:
        marks = ["?" if connection.dialect.name == "sqlite" else "%s"] * len(rows[0])
        connection.exec_driver_sql(f"INSERT INTO {into} VALUES ({', '.join(marks)})", rows)


class Archive:
    def __init__(self, database: Engine) -> None:
        self._database = database

    def by_id(self, id_: str) -> list[Workload]:
        """The workload of that id, or the finished jobs of the array of that id."""
        return self._read(_BY_ID, id=id_)

    def latest(self, owner: str, name: str) -> list[Workload]:
        """The newest workload of a name: one record, or the finished jobs of an array."""
        newest = self._read(_BY_NAME, owner=owner, name=name)
        return self.by_id(newest[0].array) if newest and newest[0].array else newest

    def recent(self, limit: int) -> list[Workload]:
        return self._read(_RECORDS.order_by(archive.c.finished_ns.desc()).limit(limit))

    def timeline(self, workload: str, limit: int) -> list[TimelineEvent]:
        """The last `limit` notices, oldest first."""
        query = select(notices.c.notice).where(notices.c.workload == workload)
        with self._database.connect() as connection:
            rows = connection.scalars(query.order_by(notices.c.position.desc()).limit(limit))
            return [_decode_notice(row) for row in rows][::-1]

    def _read(self, query: Executable, **values: str) -> list[Workload]:
        with self._database.connect() as connection:
            return [_decode_workload(row) for row in connection.scalars(query, values)]
