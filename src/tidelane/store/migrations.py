"""Bringing stored data from the format that it has to the one that this version writes."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sqlalchemy import Connection, func, insert, inspect, select, update

from tidelane.model.errors import TidelaneError
from tidelane.store.schema import (
    api_keys,
    gpu_spans,
    leader,
    metadata,
    service_history,
    stored_format,
    token_usage,
    usage_sources,
)

if TYPE_CHECKING:
    from alembic.operations import Operations


def _add_keys_and_token_counts(operations: "Operations") -> None:
    metadata.create_all(operations.get_bind(), [api_keys, token_usage, usage_sources])


def _add_histories_of_services_and_gpus(operations: "Operations") -> None:
    metadata.create_all(operations.get_bind(), [service_history, gpu_spans])


UPGRADES: list[Callable[["Operations"], None]] = [
    _add_keys_and_token_counts,
    _add_histories_of_services_and_gpus,
]
"""The first leads from format 1 to 2, and so on. An empty database skips them all."""

_SCHEMA_LOCK = 0x7469_6465


def newest_format() -> int:
    return len(UPGRADES) + 1


def check_format(connection: Connection) -> int | None:
    """The database's format, or None if it is empty. One from a later version is refused."""
    if not inspect(connection).has_table(stored_format.name):
        return None
    version: int | None = connection.scalar(select(stored_format.c.version))
    if version is not None and version > newest_format():
        raise TidelaneError(
            f"the database has format {version}, and this Tidelane reads up to "
            f"{newest_format()}. It was left untouched. Upgrade Tidelane."
        )
    return version


def bring_up_to_date(connection: Connection) -> None:
    """All of it happens in the caller's transaction, so a failed upgrade changes nothing."""
    if check_format(connection) == newest_format():
        return
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # Its driver begins none for ALTER or CREATE.
    else:
        connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
    version = check_format(connection)
    if version is None:
        metadata.create_all(connection)
        connection.execute(insert(stored_format).values(version=newest_format()))
        connection.execute(insert(leader).values(epoch=0, beat=0, holder="", url=""))
        return
    from alembic.operations import Operations
    from alembic.runtime.migration import MigrationContext

    for upgrade in UPGRADES[version - 1 :]:
        upgrade(Operations(MigrationContext.configure(connection)))
    connection.execute(update(stored_format).values(version=newest_format()))
