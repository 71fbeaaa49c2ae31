import sqlite3
from contextlib import closing

import pytest


def spoil_a_row(value):
    def spoil(file):
        with closing(sqlite3.connect(file)) as database, database:
            database.execute("UPDATE journal SET batch = ? WHERE position = 1", [value])

    return spoil


def spoil_the_pages(file):
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    file.write_bytes(file.read_bytes()[:4096].ljust(file.stat().st_size, b"\xff"))


@pytest.mark.parametrize(
    ("spoil", "place"),
    [(spoil_a_row(b'{"put": [\xff'), "row 1 of its journal"), (spoil_the_pages, "its file")],
)
def test_the_server_names_the_damage_and_the_way_out(live, spoil, place):
    live.start("server", "server", "--port=0")
    live.client.apply([{"type": "queue", "name": "lab"}])
    live.kill("server")
    spoil(live.home / "tidelane.db")

    message = " ".join(live.cli("server", "--port=0").stderr.split())

    assert f"the database is damaged: {place}" in message
    assert "tidelane db restore" in message
    assert "Traceback" not in message
