import pytest
from sqlalchemy import update

from harness.core import job, node, queue, service
from harness.journaled import Journaled, by_id
from tidelane import TidelaneError
from tidelane.store.archive import Archive
from tidelane.store.database import open_database
from tidelane.store.journal import Journal
from tidelane.store.migrations import newest_format
from tidelane.store.schema import stored_format


def test_a_snapshot_and_the_journal_after_it_give_back_every_record(url):
    cluster = Journaled(url, node("a", gpus=2))
    cluster.run(queue("lab"), job("low", queue="lab", env={"A": "é"}), job("done"))
    cluster.journal.snapshot(cluster.state.records())
    cluster.finish("done")
    cluster.run(service("chat", gpus=2))

    assert by_id(Journal(open_database(url)).load()) == by_id(cluster.state.records())


def test_a_finished_job_leaves_the_core_and_stays_in_the_archive(url):
    cluster = Journaled(url, node("a"))
    cluster.run(job("train"))
    cluster.finish("train", 3)
    cluster.wait("1h")

    archive = Archive(cluster.journal.database)
    kept = archive.by_id(archive.latest_id("ada", "train"))
    assert not cluster.state.workloads
    assert kept.exit_code == 3
    assert [n.event for n in archive.timeline(kept.id, 10)] == ["submitted", "started", "failed"]


def test_a_newer_format_is_refused(url):
    with open_database(url).begin() as connection:
        connection.execute(update(stored_format).values(version=newest_format() + 1))

    with pytest.raises(TidelaneError, match="left untouched"):
        open_database(url)
