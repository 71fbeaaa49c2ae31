"""Finished workloads and every timeline. They are read on demand and never loaded whole."""

from collections.abc import Collection
from functools import lru_cache
from hashlib import sha256

import msgspec
from sqlalchemy import Connection, Engine, Executable, bindparam, func, select

from tidelane.model.changes import Decision, TimelineEvent
from tidelane.model.records import JobArray, Submitted, Workload, template_of
from tidelane.model.specs.base import Spec
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import NEVER
from tidelane.store.codec import Decoder, encode
from tidelane.store.database import insert_rows
from tidelane.store.schema import archive, notices
from tidelane.store.upgrades import array_of

MAX_CACHED_SPECS = 64

_decode_event = Decoder(TimelineEvent)

_RECORDS = select(archive.c.record)
# An array has a row of its own beside those of its jobs, in which the two ids are equal. So has
# the spec that its jobs share, under its digest and without an owner.
_BY_ID = _RECORDS.where(archive.c.id == bindparam("id"), archive.c.owner != "")
_SPEC = _RECORDS.where(archive.c.id == bindparam("id"))
_COLUMNS = "archive (id, owner, name, array_id, submitted_ns, finished_ns, record)"
_WORKLOADS = _RECORDS.where(archive.c.id != archive.c.array_id)
_BY_ARRAY = _WORKLOADS.where(archive.c.array_id == bindparam("id"))
_BY_NAME = (
    select(archive.c.id, archive.c.array_id)
    .where(archive.c.owner == bindparam("owner"), archive.c.name == bindparam("name"))
    .order_by(archive.c.submitted_ns.desc())
    .limit(1)
)


def archive_finished(connection: Connection, now_ns: int, decision: Decision) -> None:
    finished = [
        after
        for change in decision.changes
        if isinstance(after := change.after, Submitted) and after.finished_ns is not None
        if not isinstance(change.before, Submitted) or change.before.finished_ns is None
    ]
    shared = {w.spec.as_json for w in finished if isinstance(w, Workload) and w.array}
    digests = {spec: sha256(spec).hexdigest() for spec in shared}
    specs: list[tuple[object, ...]] = [(d, "", "", d, 0, 0, spec) for spec, d in digests.items()]
    insert_rows(connection, _COLUMNS, specs, "ON CONFLICT DO NOTHING")
    insert_rows(connection, _COLUMNS, [_row(each, digests) for each in finished])
    insert_rows(
        connection,
        "notices (workload, time_ns, notice)",
        [(event.workload, now_ns, encode(event)) for event in decision.timeline],
    )


def _row(finished: Submitted, digests: dict[bytes, str]) -> tuple[object, ...]:
    w = template_of(finished)
    array = finished.id if isinstance(finished, JobArray) else w.array
    if isinstance(finished, Workload) and array:
        finished = msgspec.structs.replace(finished, spec=digests[w.spec.as_json])
    return w.id, w.owner, w.spec.name, array, w.submitted_ns, finished.finished_ns, encode(finished)


class Archive:
    def __init__(self, database: Engine) -> None:
        self._database = database
        self._shared_spec = lru_cache(MAX_CACHED_SPECS)(self._read_spec)
        self._decode_submitted = Decoder[Submitted](Submitted, self._spec_in)
        self._decode_workload = Decoder(Workload, self._spec_in)

    def by_id(self, id_: str) -> Submitted | None:
        """Ask only for what the core does not hold, or half an array may pass for the whole."""
        with self._database.connect() as connection:
            row = connection.scalar(_BY_ID, {"id": id_})
        if row:
            return self._decode_submitted(row)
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

    def finished_since(
        self, since_ns: int, owners: Collection[str], names: Collection[str], limit: int
    ) -> list[Workload]:
        """No owners, or no names, stands for any."""
        query = _WORKLOADS.where(archive.c.finished_ns >= min(max(since_ns, 0), NEVER))
        for column, values in ((archive.c.owner, owners), (archive.c.name, names)):
            query = query.where(column.in_(values)) if values else query
        return self._read(query.limit(limit))

    def array_before(self, number: str) -> str:
        """Of the arrays whose ids are as long as this number, the nearest below it, or nothing."""
        ids = archive.c.array_id
        below = select(ids).where(ids < number, func.length(ids) == len(number))
        with self._database.connect() as connection:
            return connection.scalar(below.order_by(ids.desc()).limit(1)) or ""

    def timeline(self, workload: str, limit: int) -> list[TimelineEvent]:
        """The last `limit` events, oldest first."""
        query = select(notices.c.notice).where(notices.c.workload == workload)
        with self._database.connect() as connection:
            rows = connection.scalars(query.order_by(notices.c.position.desc()).limit(limit))
            return [_decode_event(row) for row in rows][::-1]

    def _read(self, query: Executable, **values: str) -> list[Workload]:
        with self._database.connect() as connection:
            rows = connection.scalars(query, values).all()
        return list(map(self._decode_workload, rows))

    def _spec_in(self, value: object) -> Spec:
        return self._shared_spec(value) if isinstance(value, str) else parse_spec(value)

    def _read_spec(self, digest: str) -> Spec:
        with self._database.connect() as connection:
            stored = connection.scalar(_SPEC, {"id": digest})
        return parse_spec(msgspec.json.decode(stored or b""))
