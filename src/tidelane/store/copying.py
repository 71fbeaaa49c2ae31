"""Backups, restores and moves are all one copy. A backup is simply an SQLite database."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, Engine, Table, delete, func, insert, select

from tidelane.model.errors import Refused, TidelaneError
from tidelane.store.database import explained, missing_file, open_database, open_untouched
from tidelane.store.leadership import MOVED, read_seat, take_seat
from tidelane.store.migrations import check_format, newest_format
from tidelane.store.schema import leader, metadata, servers, stored_format

ROWS_AT_A_TIME = 2000
_OF_ONE_DATABASE = (stored_format, leader, servers)


def back_up(url: str, file: Path) -> int:
    """Copy one moment of a database that may be in use. Returns the number of rows."""
    if file.exists():
        raise Refused(f"{file} exists already. Choose another name, or remove it.")
    try:
        with _current(url) as source, TemporaryDirectory(dir=file.parent) as folder:
            if read_seat(source).holder == MOVED:
                raise Refused("that database was moved. Name the new one with --database.")
            draft = Path(folder, "backup.db")
            draft.touch(0o600)
            rows = _copy(source, f"sqlite:///{draft}")
            with closing(sqlite3.connect(draft)) as connection:
                connection.execute("PRAGMA journal_mode=DELETE")  # So that it is one file.
            os.replace(draft, file)
    except OSError as error:
        raise TidelaneError(f"cannot write {file}: {error.strerror}.") from None
    return rows


def restore(file: Path, url: str) -> int:
    """Fill an empty database from a backup of this or any earlier version."""
    with TemporaryDirectory() as folder:
        try:
            with (
                closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as backup,
                closing(sqlite3.connect(f"{folder}/backup.db")) as scratch,
            ):
                backup.execute(f"SELECT version FROM {stored_format.name}")
                backup.backup(scratch)
        except sqlite3.Error as error:
            raise Refused(f'{file} is not a backup: {error}. Make one with "db backup".') from None
        with _closing(open_database(f"sqlite:///{folder}/backup.db")) as source:
            return _copy(source, url)


def move(url: str, target_url: str) -> int:
    """Copy a database, having ended its leader's term so that nothing is written behind us."""
    with _current(url) as source, explained("cannot move the database"):
        with _closing(open_database(target_url)) as target, target.connect() as connection:
            _check_empty(connection)
        while not take_seat(source, read_seat(source), MOVED, ""):
            pass
        try:
            return _copy(source, target_url)
        except BaseException:
            take_seat(source, read_seat(source), "", "")
            raise


@contextmanager
def _closing(database: Engine) -> Iterator[Engine]:
    try:
        yield database
    finally:
        database.dispose()


@contextmanager
def _current(url: str) -> Iterator[Engine]:
    if file := missing_file(url):
        raise Refused(f"there is no database at {file}. Name the server's with --database.")
    with _closing(open_untouched(url)) as database:
        with database.connect() as connection:
            version = check_format(connection)
        if version is None:
            raise Refused("that database is empty. Name the server's with --database.")
        if version < newest_format():
            raise Refused(f"that database has format {version}. Use the version that wrote it.")
        yield database


def _tables() -> list[Table]:
    return [table for table in metadata.sorted_tables if table not in _OF_ONE_DATABASE]


def _check_empty(connection: Connection) -> None:
    if any(connection.execute(select(table).limit(1)).first() for table in _tables()):
        raise Refused("the database to fill holds data, and was left untouched. Name a new one.")


def _copy(source: Engine, target_url: str) -> int:
    rows = 0
    with (
        _closing(open_database(target_url)) as target,
        explained("cannot copy the database"),
        source.connect() as reading,
        target.begin() as writing,
    ):
        if source.dialect.name == "sqlite":
            reading.exec_driver_sql("BEGIN")
        else:
            reading.execution_options(isolation_level="REPEATABLE READ")
        writing.execute(delete(servers))
        _check_empty(writing)
        for table in _tables():
            query = select(table).execution_options(yield_per=ROWS_AT_A_TIME)
            for some in reading.execute(query).mappings().partitions():
                writing.execute(insert(table), [dict(row) for row in some])
                rows += len(some)
            if target.dialect.name == "postgresql":
                _go_on_counting(writing, table)
    return rows


def _go_on_counting(connection: Connection, table: Table) -> None:
    if (column := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        connection.execute(select(func.setval(sequence, func.greatest(func.max(column), 1))))
