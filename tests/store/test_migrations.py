import pytest
from sqlalchemy import Column, String, inspect

from tidelane.model.errors import TidelaneError
from tidelane.store import migrations
from tidelane.store.database import open_database


def add_colour(operations):
    operations.add_column("archive", Column("colour", String))


def fail(operations):
    operations.drop_table("no_such_table")


def shape(database):
    with database.connect() as connection:
        columns = {column["name"] for column in inspect(connection).get_columns("archive")}
        return migrations.check_format(connection), "colour" in columns


def test_an_older_database_is_upgraded_once(database, url, monkeypatch):
    monkeypatch.setattr(migrations, "UPGRADES", [*migrations.UPGRADES, add_colour])

    open_database(url)

    assert shape(open_database(url)) == (migrations.newest_format(), True)


def test_an_upgrade_that_fails_half_way_changes_nothing(database, url, monkeypatch):
    before = shape(database)
    monkeypatch.setattr(migrations, "UPGRADES", [*migrations.UPGRADES, add_colour, fail])

    with pytest.raises(TidelaneError, match="no_such_table"):
        open_database(url)

    assert shape(database) == before
