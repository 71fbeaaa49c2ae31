import os
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import insert
from sqlalchemy.exc import OperationalError

from harness.live import is_gone
from tidelane.store.database import connect, open_database
from tidelane.store.journal import Journal
from tidelane.store.leadership import Term, read_seat, take_seat
from tidelane.store.schema import journal


def test_the_store_passes_the_same_tests_as_on_sqlite(postgres):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).parents[2] / "store"],
        env=os.environ | {"TIDELANE_TEST_POSTGRES": postgres.url},
        capture_output=True,
        text=True,
        check=False,
    )

    assert done.returncode == 0, done.stdout


def test_a_leader_that_froze_just_before_its_commit_holds_up_nobody(postgres):
    database = open_database(url := postgres.fresh_database())
    old = Term(connect(url), take_seat(database, read_seat(database), "old", ""))
    with old.database.connect() as frozen:
        frozen.execute(insert(journal).values(position=1, time_ns=0, batch=b"not a batch"))

        assert take_seat(database, read_seat(database), "new", "") == old.epoch + 1

        with pytest.raises(OperationalError):
            frozen.commit()
    assert Journal(database).load() == []


def test_a_cluster_moves_from_sqlite_under_a_running_job_and_is_backed_up(live, postgres):
    live.up(gateway=False)
    pid, url = live.sleeper("train", gpu=1), postgres.fresh_database()
    live.kill("server")

    assert live.cli("db", "move", url).returncode == 0
    assert "was moved" in live.cli("server", "--port=0").stderr
    live.start("server", "server", "--port=0", f"--database={url}")

    assert live.client.wait(live.submit("next", "true", gpu=1).id, timeout=60).exit_code == 0
    assert not is_gone(pid)
    assert live.client.describe("train").state == "running"
    assert "Saved" in live.cli("db", "backup", "monday.db", "--database", url).stdout
