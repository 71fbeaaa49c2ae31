import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from harness.samples import what_users_see
from tidelane.store import copying
from tidelane.store.database import open_database
from tidelane.store.migrations import newest_format
from tidelane.store.schema import metadata


@pytest.mark.parametrize("version", range(1, newest_format() + 1))
def test_every_earlier_format_opens_whole(version, url, live):
    sample, file = Path(__file__).parent / f"samples/format-{version}", live.folder / "sample.db"
    with closing(sqlite3.connect(file)) as database:
        database.executescript(sample.with_suffix(".sql").read_text())

    copying.restore(file, url)
    live.start("server", "server", "--port=0", f"--database={url}")

    assert what_users_see(live) == json.loads(sample.with_suffix(".json").read_text())
    with open_database(f"sqlite:///{file}").connect() as connection:
        unmigrated = compare_metadata(MigrationContext.configure(connection), metadata)
    assert not unmigrated, "a table has changed, so store/migrations.py needs an upgrade"
