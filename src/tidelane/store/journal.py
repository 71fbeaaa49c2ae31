"""The journal holds changes, not inputs, so a later version need not decide as this one did."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection, Engine, delete, insert, select

from tidelane.model.changes import Decision
from tidelane.model.records import Record
from tidelane.store.archive import archive_finished
from tidelane.store.codec import Batch, Decoder, batch_of, encode, key_of, upgraded
from tidelane.store.schema import journal, snapshots

Projection = Callable[[Connection, int, Decision], None]
"""Keeps a table in step with the journal, inside the same transaction."""

MIN_TAIL_BYTES = 1 << 20

_decode = Decoder(Batch)


class Journal:
    def __init__(self, database: Engine) -> None:
        self.database = database
        self.projections: list[Projection] = [archive_finished]
        self.position = 0
        self._snapshot_bytes = self._tail_bytes = 0

    def load(self) -> list[Record]:
        with self.database.connect() as connection:
            snapshot = connection.execute(select(snapshots.c.position, snapshots.c.batch)).all()
            tail = connection.execute(
                select(journal.c.position, journal.c.batch).order_by(journal.c.position)
            ).all()
        self._snapshot_bytes = sum(len(row.batch) for row in snapshot)
        self._tail_bytes = sum(len(row.batch) for row in tail)
        records: dict[tuple[str, str], Record] = {}
        for row in (*snapshot, *tail):
            self.position = row.position
            batch = _decode(row.batch)
            records.update((key_of(record), record) for record in batch.put)
            for key in batch.dropped:
                records.pop(key, None)
        return list(map(upgraded, records.values()))

    def commit(self, now_ns: int, decision: Decision) -> None:
        """When this returns, the decision is on disk and may be acted on."""
        batch = encode(batch_of(decision.changes))
        row = {"position": self.position + 1, "time_ns": now_ns, "batch": batch}
        with self.database.begin() as connection:
            connection.execute(insert(journal), row)
            for project in self.projections:
                project(connection, now_ns, decision)
        self.position += 1
        self._tail_bytes += len(batch)

    @property
    def wants_snapshot(self) -> bool:
        """Tying the tail to the snapshot's size keeps the cost per change constant."""
        return self._tail_bytes > max(2 * self._snapshot_bytes, MIN_TAIL_BYTES)

    def snapshot(self, records: Sequence[Any]) -> None:
        """Replace the journal so far with the records that it adds up to."""
        batch = encode(Batch(list(records)))
        with self.database.begin() as connection:
            connection.execute(delete(snapshots))
            connection.execute(insert(snapshots), {"position": self.position, "batch": batch})
            connection.execute(delete(journal).where(journal.c.position <= self.position))
        self._snapshot_bytes, self._tail_bytes = len(batch), 0
