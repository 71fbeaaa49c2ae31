import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import select

from harness.samples import SECRET_KEY, what_is_stored, what_users_see
from tidelane.store import copying
from tidelane.store.database import open_database
from tidelane.store.migrations import newest_format
from tidelane.store.schema import metadata

SAMPLES = Path(__file__).with_name("samples")


def unpacked(version, folder):
    with closing(sqlite3.connect(file := folder / "sample.db")) as database:
        database.executescript((SAMPLES / f"format-{version}.sql").read_text())
    return file


@pytest.mark.parametrize("version", range(1, newest_format() + 1))
def test_every_earlier_format_opens_whole(version, url, database, live, monkeypatch):
    kept = json.loads((SAMPLES / f"format-{version}.json").read_text())
    monkeypatch.setenv("TIDELANE_SECRET_KEY", SECRET_KEY)

    copying.restore(unpacked(version, live.folder), url)

    assert what_is_stored(database, None) == kept["stored"]
    live.start("server", "server", "--port=0", f"--database={url}")
    assert what_users_see(live) == kept["seen"]


@pytest.mark.parametrize("version", range(1, newest_format() + 1))
def test_migrations_lead_to_the_tables_that_the_code_declares(version, tmp_path):
    with open_database(f"sqlite:///{unpacked(version, tmp_path)}").connect() as connection:
        unmigrated = compare_metadata(MigrationContext.configure(connection), metadata)

    assert not unmigrated, "a table has changed, so store/migrations.py needs an upgrade"


def test_the_newest_sample_has_rows_in_every_table(tmp_path):
    with open_database(f"sqlite:///{unpacked(newest_format(), tmp_path)}").connect() as connection:
        empty = [n for n, t in metadata.tables.items() if not connection.execute(select(t)).first()]

    assert empty == ["servers"], "it names running servers, so it alone may be empty"
