"""Opening a database, and refusing one that this version must not touch."""

import pkgutil
from importlib import import_module
from typing import Any

from sqlalchemy import Engine, create_engine, event, insert, inspect, select
from sqlalchemy.exc import SQLAlchemyError

import tidelane.store
from tidelane.model.errors import TidelaneError
from tidelane.store.schema import FORMAT_VERSION, metadata, stored_format


def open_database(url: str) -> Engine:
    for module in pkgutil.iter_modules(tidelane.store.__path__):
        import_module(f"tidelane.store.{module.name}")  # Each defines its own tables.
    try:
        database = create_engine(url)
        if database.dialect.name == "sqlite":
            event.listen(database, "connect", _make_durable)
        with database.begin() as connection:
            version = None
            if inspect(connection).has_table(stored_format.name):
                version = connection.scalar(select(stored_format.c.version))
            if version is not None and version > FORMAT_VERSION:
                raise TidelaneError(
                    f"the database has format {version}, and this Tidelane reads up to "
                    f"{FORMAT_VERSION}. It was left untouched. Upgrade Tidelane."
                )
            metadata.create_all(connection)
            if version is None:
                connection.execute(insert(stored_format).values(version=FORMAT_VERSION))
    except SQLAlchemyError as error:
        raise TidelaneError(f"cannot open the database: {cause_of(error)}") from None
    return database


def cause_of(error: SQLAlchemyError) -> str:
    """The driver's own words, without the statement and its values."""
    return str(getattr(error, "orig", None) or error).splitlines()[0]


def _make_durable(connection: Any, _: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
