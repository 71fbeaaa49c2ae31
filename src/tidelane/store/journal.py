"""The journal holds changes, not inputs, so a later version need not decide as this one did."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Raw
from sqlalchemy import Connection, Engine, delete, func, insert, select

from tidelane.model.changes import Decision
from tidelane.model.records import Record
from tidelane.store.archive import Archive, archive_finished
from tidelane.store.codec import (
    Batch,
    Key,
    batch_encoder,
    batch_of,
    decode_batch,
    encode,
    key_of,
    latest_of,
)
from tidelane.store.database import Damaged
from tidelane.store.schema import journal, snapshots
from tidelane.store.upgrades import upgraded

Projection = Callable[[Connection, int, Decision], None]
"""Keeps a table in step with the journal, inside the same transaction."""

MIN_TAIL_BYTES = 1 << 20
SLICE_BYTES = 1 << 19
"""About how much one transaction of a snapshot writes or deletes."""
MAX_ROWS_PER_SLICE = 1000

_APPEND = insert(journal)


class Journal:
    def __init__(self, database: Engine) -> None:
        self.database = database
        self.projections: list[Projection] = [archive_finished]
        self.position = 0
        self._snapshot_bytes = self._tail_bytes = 0
        self._since_snapshot: set[Key] | None = None
        """While a snapshot is being written, the records that have changed since it began."""

    def load(self) -> list[Record]:
        with self.database.connect() as connection:
            # Only an earlier release wrote its snapshot to a table of its own.
            rows = [
                *connection.execute(select(snapshots.c.position, snapshots.c.batch)),
                *connection.execute(
                    select(journal.c.position, journal.c.batch).order_by(journal.c.position)
                ),
            ]
        records: dict[Key, Record] = {}
        versions = 0
        for row in rows:
            self.position = row.position
            try:
                batch = decode_batch(row.batch)
            except Damaged as damage:
                raise Damaged(damage.cause, f"row {row.position} of its journal") from None
            versions += len(batch.put)
            records.update((key_of(record), record) for record in batch.put)
            for key in batch.dropped:
                records.pop(key, None)
        stored_bytes = sum(len(row.batch) for row in rows)
        self._snapshot_bytes = stored_bytes * len(records) // max(versions, 1)
        self._tail_bytes = stored_bytes - self._snapshot_bytes
        return upgraded(records.values(), Archive(self.database).jobs_of)

    def commit(self, now_ns: int, decision: Decision) -> None:
        """When this returns, the decision is on disk and may be acted on."""
        latest = latest_of(decision.changes)
        batch = batch_encoder()(batch_of(latest))
        with self.database.begin() as connection:
            self._append(connection, now_ns, batch)
            for project in self.projections:
                project(connection, now_ns, decision)
        self.position += 1
        self._tail_bytes += len(batch)
        if self._since_snapshot is not None:
            self._since_snapshot.update(latest)

    @property
    def wants_snapshot(self) -> bool:
        """Tying the tail to the snapshot's size keeps the cost per change constant."""
        return self._tail_bytes > max(2 * self._snapshot_bytes, MIN_TAIL_BYTES)

    def snapshot(self, records: Sequence[Record]) -> None:
        for _ in self.snapshot_in_slices(records):
            pass

    def snapshot_in_slices(self, records: Sequence[Record]) -> Iterator[None]:
        """Replace the journal so far with the records that it adds up to.

        They are appended to it, and then the rows before them are deleted, oldest first. It yields
        after each transaction. Commits may come in between, and so may a crash, since the journal
        adds up to the same at every point.
        """
        obsolete, obsolete_bytes, written = self.position, self._tail_bytes, 0
        self._since_snapshot = changed = set[Key]()
        try:
            for batch in _slices(list(records), changed):
                with self.database.begin() as connection:
                    self._append(connection, 0, batch)
                self.position += 1
                written += len(batch)
                yield
        finally:
            self._since_snapshot = None
        while self._delete_oldest(obsolete):
            yield
        self._snapshot_bytes, self._tail_bytes = written, self._tail_bytes - obsolete_bytes

    def _append(self, connection: Connection, now_ns: int, batch: bytes) -> None:
        row = {"position": self.position + 1, "time_ns": now_ns, "batch": batch}
        connection.execute(_APPEND, row)

    def _delete_oldest(self, up_to: int) -> bool:
        """Returns whether there was any row to delete."""
        sizes = select(journal.c.position, func.length(journal.c.batch))
        oldest = sizes.where(journal.c.position <= up_to).order_by(journal.c.position)
        with self.database.begin() as connection:
            connection.execute(delete(snapshots))
            last = total = 0
            for position, size in connection.execute(oldest.limit(MAX_ROWS_PER_SLICE)).all():
                if total < SLICE_BYTES:
                    last, total = position, total + size
            connection.execute(delete(journal).where(journal.c.position <= last))
        return total > 0


def _slices(records: list[Record], changed: set[Key]) -> Iterator[bytes]:
    """There is at least one, so that the journal never loses its position."""
    while True:
        put: list[Any] = []
        size, encode_record = 0, batch_encoder()
        for _ in range(min(len(records), MAX_ROWS_PER_SLICE)):
            if size < SLICE_BYTES and key_of(record := records.pop()) not in changed:
                put.append(Raw(encode_record(record)))
                size += len(put[-1])
        yield encode(Batch(put))
        if not records:
            return
