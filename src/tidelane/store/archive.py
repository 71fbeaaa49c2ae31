"""Finished workloads and every timeline. They are read on demand and never loaded whole."""

from sqlalchemy import Connection, Engine, Executable, bindparam, select

from tidelane.model.changes import Decision, TimelineEvent
from tidelane.model.records import JobArray, Submitted, Workload, template_of
from tidelane.model.units import NEVER
from tidelane.store.codec import Decoder, encode
from tidelane.store.schema import archive, notices
from tidelane.store.upgrades import array_of

_decode_submitted = Decoder[Submitted](Submitted)
_decode_workload = Decoder(Workload)
_decode_event = Decoder(TimelineEvent)

_RECORDS = select(archive.c.record)
_BY_ID = _RECORDS.where(archive.c.id == bindparam("id"))
# An array has a row of its own beside those of its jobs, in which the two ids are equal.
_WORKLOADS = _RECORDS.where(archive.c.id != archive.c.array_id)
_BY_ARRAY = _WORKLOADS.where(archive.c.array_id == bindparam("id"))
_BY_NAME = (
    select(archive.c.id, archive.c.array_id)
    .where(archive.c.owner == bindparam("owner"), archive.c.name == bindparam("name"))
    .order_by(archive.c.submitted_ns.desc())
    .limit(1)
)


def archive_finished(connection: Connection, now_ns: int, decision: Decision) -> None:
    finished = (
        after
        for change in decision.changes
        if isinstance(after := change.after, Submitted) and after.finished_ns is not None
        if not isinstance(change.before, Submitted) or change.before.finished_ns is None
    )
    _insert(
        connection,
        "archive (id, owner, name, array_id, submitted_ns, finished_ns, record)",
        list(map(_row, finished)),
    )
    _insert(
        connection,
        "notices (workload, time_ns, notice)",
        [(event.workload, now_ns, encode(event)) for event in decision.timeline],
    )


def _row(finished: Submitted) -> tuple[object, ...]:
    w = template_of(finished)
    array = finished.id if isinstance(finished, JobArray) else w.array
    return w.id, w.owner, w.spec.name, array, w.submitted_ns, finished.finished_ns, encode(finished)


def _insert(connection: Connection, into: str, rows: list[tuple[object, ...]]) -> None:
    """Straight to the driver, since SQLAlchemy takes longer over a row than the database does."""
    if rows:
        marks = ["?" if connection.dialect.name == "sqlite" else "%s"] * len(rows[0])
        connection.exec_driver_sql(f"INSERT INTO {into} VALUES ({', '.join(marks)})", rows)


class Archive:
    def __init__(self, database: Engine) -> None:
        self._database = database

    def by_id(self, id_: str) -> Submitted | None:
        """Ask only for what the core does not hold, or half an array may pass for the whole."""
        with self._database.connect() as connection:
            if row := connection.scalar(_BY_ID, {"id": id_}):
                return _decode_submitted(row)
        jobs = self.jobs_of(id_)
        return array_of(jobs[0], jobs) if jobs else None

    def latest_id(self, owner: str, name: str) -> str | None:
        """Of the newest workload of a name, or of the newest array with a finished job."""
        with self._database.connect() as connection:
            row = connection.execute(_BY_NAME, {"owner": owner, "name": name}).first()
        return (row.array_id or row.id) if row else None

    def jobs_of(self, array: str) -> list[Workload]:
        return self._read(_BY_ARRAY, id=array)

    def recent(self, limit: int, by_ns: int = NEVER) -> list[Workload]:
        finished = _WORKLOADS.where(archive.c.finished_ns <= by_ns)
        return self._read(finished.order_by(archive.c.finished_ns.desc()).limit(limit))

    def timeline(self, workload: str, limit: int) -> list[TimelineEvent]:
        """The last `limit` events, oldest first."""
        query = select(notices.c.notice).where(notices.c.workload == workload)
        with self._database.connect() as connection:
            rows = connection.scalars(query.order_by(notices.c.position.desc()).limit(limit))
            return [_decode_event(row) for row in rows][::-1]

    def _read(self, query: Executable, **values: str) -> list[Workload]:
        with self._database.connect() as connection:
            return [_decode_workload(row) for row in connection.scalars(query, values)]
