"""One row says who leads. Every transaction that writes checks it, so a stale leader cannot."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, Engine, delete, event, insert, select, text, update

from tidelane.model.errors import Unavailable
from tidelane.store.schema import leader, servers

MOVED = "moved"
"""The holder of a database whose data has gone to another."""

_READS = ("SELECT", "PRAGMA", "BEGIN", "SHOW")

# The epoch is the row's key. A shared lock on the key holds up a take-over, which changes it,
# until the commit; it does not hold up the leader's own beat.
_CHECKS = {
    "postgresql": "SELECT 1 FROM leader WHERE epoch = {} FOR KEY SHARE",
    "sqlite": "UPDATE leader SET beat = beat WHERE epoch = {}",
}

# A leader that froze in the middle of a transaction would keep that lock for ever.
_END_STALE_WRITERS = text(
    """
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE relation = 'leader'::regclass AND mode <> 'AccessShareLock' AND pid <> pg_backend_pid()
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND EXISTS (SELECT 1 FROM leader WHERE epoch = :epoch AND beat = :beat)
    """
)


class Deposed(Unavailable):
    def __init__(self) -> None:
        super().__init__("this server no longer leads: another has taken over its database.")


class LeaderRecord(NamedTuple):
    epoch: int
    beat: int
    """Counts up while the leader lives. Each standby times it, so no two clocks need agree."""
    holder: str
    """The leader's host and state folder. Empty if nobody leads."""
    url: str


def read_seat(database: Engine) -> LeaderRecord:
    with database.connect() as connection:
        return LeaderRecord(*connection.execute(select(leader)).one())


def take_seat(database: Engine, seen: LeaderRecord, holder: str, url: str) -> int | None:
    """The new epoch, or None if the row is no longer as it was seen."""
    with database.begin() as connection:
        if database.dialect.name == "postgresql":
            connection.execute(text("SET LOCAL lock_timeout = '1s'"))
            connection.execute(_END_STALE_WRITERS, {"epoch": seen.epoch, "beat": seen.beat})
        unchanged = update(leader).where(leader.c.epoch == seen.epoch, leader.c.beat == seen.beat)
        taken = connection.execute(unchanged.values(epoch=seen.epoch + 1, holder=holder, url=url))
        return seen.epoch + 1 if taken.rowcount else None


def enrol(database: Engine, holder: str, url: str) -> None:
    """Make a server known, so that agents and gateways look there when the leader is gone."""
    with database.begin() as connection:
        connection.execute(delete(servers).where(servers.c.holder == holder))
        connection.execute(insert(servers).values(holder=holder, url=url))


def withdraw(database: Engine, holder: str) -> None:
    with database.begin() as connection:
        connection.execute(delete(servers).where(servers.c.holder == holder))


def server_urls(database: Engine) -> tuple[str, ...]:
    with database.connect() as connection:
        return tuple(connection.scalars(select(servers.c.url).distinct().order_by(servers.c.url)))


class Term:
    """One server's time as leader. From here on, `database` takes writes only while it lasts."""

    def __init__(self, database: Engine, epoch: int) -> None:
        self.database, self.epoch = database, epoch
        self._check = _CHECKS[database.dialect.name].format(epoch)
        event.listen(database, "begin", self._begun)
        event.listen(database, "before_cursor_execute", self._fence)

    def confirm(self) -> None:
        if read_seat(self.database).epoch != self.epoch:
            raise Deposed

    def beat(self) -> None:
        with self.database.begin() as connection:
            connection.execute(update(leader).values(beat=leader.c.beat + 1))

    def resign(self) -> None:
        """Let a standby take over without waiting."""
        with self.database.begin() as connection:
            connection.execute(update(leader).values(holder="", url=""))

    def _begun(self, connection: Connection) -> None:
        connection.info["checked"] = False

    def _fence(self, connection: Connection, _: Any, statement: str, *__: Any) -> None:
        if connection.info.get("checked") or statement.lstrip()[:6].upper().startswith(_READS):
            return
        connection.info["checked"] = True
        if not connection.exec_driver_sql(self._check).rowcount:
            connection.info["checked"] = False
            raise Deposed
