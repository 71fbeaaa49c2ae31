import pytest
from msgspec.structs import replace
from sqlalchemy import func, select, update

from harness.core import job, node, queue, service
from harness.journaled import Journaled, by_id
from tidelane import TidelaneError
from tidelane.core.engine import Engine
from tidelane.model import events
from tidelane.model.records import Dependency, JobArray
from tidelane.store.archive import Archive
from tidelane.store.database import open_database
from tidelane.store.journal import Journal
from tidelane.store.migrations import newest_format
from tidelane.store.schema import archive, journal, stored_format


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


def test_the_journal_is_whole_after_every_slice_of_a_snapshot(url, monkeypatch):
    monkeypatch.setattr("tidelane.store.journal.SLICE_BYTES", 2000)
    cluster = Journaled(url, node("a", gpus=1))
    cluster.submit(job("sweep", array=40))
    began_at, slices = cluster.journal.position, 0

    for _ in cluster.journal.snapshot_in_slices(cluster.state.records()):
        cluster.cancel(f"sweep.{slices}")
        cluster.wait("2m")
        slices += 1
        assert by_id(Journal(cluster.journal.database).load()) == by_id(cluster.state.records())

    assert slices > 4
    with cluster.journal.database.connect() as connection:
        assert min(connection.scalars(select(journal.c.position))) > began_at


def test_an_array_stored_as_chains_keeps_its_limit_its_past_and_its_dependents(url):
    cluster = Journaled(url, node("a"))
    cluster.submit(job("sweep", array=4, array_parallel=1), job("alert", after_failure="sweep"))
    cluster.finish("sweep.0", exit_code=1)
    cluster.wait("1h")
    ids = [cluster.workload(f"sweep.{n}").id for n in range(4)]
    # As release 3dfaed1 had it: no record for the array, and a dependency for each job.
    waits = {ids[n]: [ids[n - 1]] for n in (2, 3)} | {cluster.workload("alert").id: ids[1:]}
    as_released = [
        replace(r, throttled=False, waits_for=tuple(Dependency(w, "end") for w in waits[r.id]))
        if r.id in waits
        else r
        for r in cluster.state.records()
        if not isinstance(r, JobArray)
    ]
    cluster.journal.snapshot(as_released)

    cluster.engine = Engine(cluster.journal.load())
    cluster.submit(job("publish", after="sweep"))
    assert cluster.reason("publish") == "it depended on sweep.0, which ended as failed"
    cluster.cancel("sweep.2")
    for name in ("sweep.1", "sweep.3"):
        assert cluster.running == {name}
        cluster.finish(name)
    assert cluster.running == {"alert"}


def test_the_jobs_of_an_array_share_one_stored_spec(url):
    cluster, large = Journaled(url, node("a")), "x" * 50_000
    cluster.submit(job("sweep", array=60, env={"LARGE": large}), job("other", array=2))
    first = cluster.workload("sweep.0")
    stored = cluster.journal.database

    def copies(column):
        with stored.connect() as connection:
            return connection.scalar(select(func.sum(func.length(column)))) // len(large)

    cluster.journal.snapshot(list(cluster.state.records()))
    assert copies(journal.c.batch) == 1
    assert by_id(cluster.journal.load()) == by_id(cluster.state.records())

    cluster.send(events.Cancel(first.array))
    cluster.wait("1h")
    assert copies(journal.c.batch) < 20
    assert copies(archive.c.record) <= 3  # The array's own record has the others.
    assert [each.spec for each in Archive(stored).jobs_of(first.array)] == [first.spec] * 60
    assert Archive(stored).by_id(first.id).spec == first.spec
