import pytest

from harness.core import job, node, queue
from harness.journaled import Journaled, by_id
from tidelane.model.errors import Refused
from tidelane.store import copying
from tidelane.store.archive import Archive
from tidelane.store.database import connect, open_database
from tidelane.store.journal import Journal
from tidelane.store.leadership import Deposed, Term, read_seat


def busy_cluster(url):
    cluster = Journaled(url, node("a", gpus=2))
    cluster.run(queue("lab"), job("done"), job("train", queue="lab"))
    cluster.finish("done", 3)
    return cluster


def test_a_backup_is_one_private_file_that_brings_everything_back(url, tmp_path):
    cluster = busy_cluster(url)
    (folder := tmp_path / "backups").mkdir()

    copying.back_up(url, folder / "monday.db")
    copying.restore(folder / "monday.db", other := f"sqlite:///{tmp_path}/other.db")

    assert [(f.name, f.stat().st_mode & 0o77) for f in folder.iterdir()] == [("monday.db", 0)]
    assert by_id(Journal(open_database(other)).load()) == by_id(cluster.state.records())
    assert Archive(open_database(other)).by_id(cluster.workload("done").id).exit_code == 3


def test_after_a_move_work_goes_on_in_the_new_database_and_not_in_the_old(url, tmp_path):
    cluster = busy_cluster(old := f"sqlite:///{tmp_path}/old.db")
    stale = Term(connect(old), read_seat(cluster.journal.database).epoch)

    copying.move(old, url)

    cluster.journal = Journal(open_database(url))
    cluster.journal.load()
    cluster.finish("train")
    timeline = Archive(cluster.journal.database).timeline(cluster.workload("train").id, 10)
    assert [notice.event for notice in timeline] == ["submitted", "started", "finished"]
    with pytest.raises(Deposed):
        stale.beat()


def test_a_moved_database_is_not_backed_up_in_place_of_the_new_one(url, tmp_path):
    busy_cluster(old := f"sqlite:///{tmp_path}/old.db")
    copying.move(old, url)

    with pytest.raises(Refused, match="was moved"):
        copying.back_up(old, tmp_path / "stale.db")


def test_a_mistyped_database_is_named_and_not_made(tmp_path):
    with pytest.raises(Refused, match=r"no database at .*typo\.db"):
        copying.back_up(f"sqlite:///{tmp_path}/typo.db", tmp_path / "backup.db")
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_ever_overwritten(url, tmp_path):
    cluster = busy_cluster(url)
    copying.back_up(url, backup := tmp_path / "backup.db")

    with pytest.raises(Refused, match="exists already"):
        copying.back_up(url, backup)
    with pytest.raises(Refused, match="holds data"):
        copying.restore(backup, url)
    with pytest.raises(Refused, match="holds data"):
        copying.move(url, f"sqlite:///{backup}")
    assert read_seat(cluster.journal.database).holder == ""


def test_what_is_no_backup_is_refused(url, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Buy more GPUs. " * 100)

    for file in (notes, tmp_path / "missing.db"):
        with pytest.raises(Refused, match="is not a backup"):
            copying.restore(file, url)
