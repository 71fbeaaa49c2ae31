"""Opening a database, and refusing one that this version must not touch."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from tidelane.host.home import close_to_others
from tidelane.model.errors import Refused, TidelaneError, Unavailable
from tidelane.store.migrations import bring_up_to_date, check_format

# Without these, a database that has dropped off the network holds a commit for a quarter hour.
_TIMEOUTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}
_SQLITE_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_CORRUPT_INDEX", "SQLITE_NOTADB")


class Damaged(TidelaneError):
    def __init__(self, cause: str, place: str = "a record") -> None:
        self.cause = cause.rstrip(".")
        super().__init__(
            f"the database is damaged: {place} cannot be read ({self.cause}). Keep a copy of it, "
            'and fill an empty one from a backup with "tidelane db restore".'
        )


def open_database(url: str) -> Engine:
    """A database in this version's format: made, or migrated, if need be."""
    database = connect(url)
    with explained("cannot open the database"), database.begin() as connection:
        bring_up_to_date(connection)
    return database


def open_untouched(url: str) -> Engine:
    """A database that this version can read, as it is."""
    database = connect(url)
    with explained("cannot open the database"), database.connect() as connection:
        check_format(connection)
    return database


def connect(url: str) -> Engine:
    address = _parsed(url)
    if address.drivername == "sqlite":
        if address.database != ":memory:":
            _keep_private(Path(str(address.database)))
        database = create_engine(address)
        event.listen(database, "connect", _make_durable)
        return database
    try:
        # Behind a pooler, the next transaction may run where the statement was never prepared.
        return create_engine(
            address.set(query={**_TIMEOUTS, **address.query}),
            connect_args={"prepare_threshold": None},
        )
    except ImportError:
        message = 'PostgreSQL needs its driver. Install Tidelane with the extra "postgresql".'
        raise TidelaneError(message) from None


def missing_file(url: str) -> Path | None:
    """The file that SQLite would have to make, if this URL were opened."""
    address = _parsed(url)
    file = Path(address.database or "")
    return file if address.drivername == "sqlite" and not file.exists() else None


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except SQLAlchemyError as error:
        if getattr(getattr(error, "orig", None), "sqlite_errorname", "") in _SQLITE_DAMAGE:
            raise Damaged(cause_of(error), "its file") from None
        raise Unavailable(f"{doing}: {cause_of(error)}") from None


def cause_of(error: SQLAlchemyError) -> str:
    """The driver's own words, without the statement and its values."""
    return (str(getattr(error, "orig", None) or error) or "no answer").splitlines()[0]


def insert_rows(
    connection: Connection, into: str, rows: list[tuple[object, ...]], clause: str = ""
) -> None:
    """Straight to the driver, since SQLAlchemy takes longer over a row than the database does."""
    if rows:
        marks = ["?" if connection.dialect.name == "sqlite" else "%s"] * len(rows[0])
        connection.exec_driver_sql(f"INSERT INTO {into} VALUES ({', '.join(marks)}) {clause}", rows)


def _parsed(url: str) -> URL:
    try:
        address = make_url(url)
        if address.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
            return address.set(drivername="postgresql+psycopg")
        if address.drivername == "sqlite" and address.database:
            return address
    except (ArgumentError, ValueError):
        pass
    # The text is not repeated, since it may hold a password.
    raise Refused(
        "that is not a database URL. Write postgresql://USER@HOST/NAME or sqlite:///FILE."
    )


def _keep_private(file: Path) -> None:
    """SQLite gives the files that it makes beside a database the mode of the database."""
    with suppress(OSError):  # SQLite meets the same error, and says so.
        # One that exists is not opened: closing it would drop this process's locks on it.
        with suppress(FileExistsError):
            file.touch(0o600, exist_ok=False)
        for suffix in ("", "-wal", "-shm"):
            close_to_others(Path(f"{file.resolve()}{suffix}"))


def _make_durable(connection: Any, _: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
