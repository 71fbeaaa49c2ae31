"""A checkpoint folder on two nodes, with MinIO between them."""

import subprocess
import threading

import pytest

from harness.live import until
from harness.object_store import KEY_ID, SECRET_KEY
from tidelane.agent.data import checkpoint_store, courier
from tidelane.agent.data.checkpoint_store import CheckpointStore, Superseded, listing
from tidelane.agent.data.s3 import Bucket
from tidelane.model.errors import TidelaneError

KEYS = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}


@pytest.fixture
def attempt(minio, tmp_path):
    def on_a_node(number, folder=None):
        (folder := folder or tmp_path / str(number)).mkdir(exist_ok=True)
        bucket = Bucket(f"s3://corpus/{tmp_path.name}/", minio.url, credentials=KEYS)
        return CheckpointStore(bucket, folder, number), folder

    return on_a_node


def test_a_running_job_is_saved_and_outlives_a_node_that_dies(
    attempt, minio, tmp_path, monkeypatch
):
    monkeypatch.setattr(courier, "QUIET_S", 0.1)
    monkeypatch.setattr(checkpoint_store, "SILENT_S", 1)
    monkeypatch.setattr(courier.Courier, "_keep_renewing", lambda _: None)
    first, folder = attempt(0)
    first.renew(writing=True)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        carrying = threading.Thread(target=courier.Courier(first, folder).accompany, args=[job.pid])
        carrying.start()
        for old, new in (("", "step-1"), ("step-1", "step-2")):
            (folder / old).rename(folder / new) if old else (folder / new).write_text("weights")
            names = ["manifest.json", new]
            until(lambda: sorted(k.split("/")[-1] for k in minio.keys(tmp_path.name)) == names)  # noqa: B023
        second, elsewhere = attempt(1)
        assert second.restore() == 1
        assert (elsewhere / "step-2").read_text() == "weights"
    carrying.join()


def test_a_node_that_was_cut_off_cannot_replace_what_a_later_start_has_saved(attempt):
    (zombie, old), (later, new), (last, found) = attempt(0), attempt(1), attempt(2)
    (new / "state").write_text("new")
    later.save(listing(new))
    (old / "state").write_text("old")
    with pytest.raises(Superseded):
        zombie.save(listing(old))
    last.restore()
    assert (found / "state").read_text() == "new"


def test_a_folder_that_changes_while_it_is_sent_replaces_nothing(attempt):
    (first, folder), (second, found) = attempt(0), attempt(1)
    (folder / "state").write_text("whole")
    first.save(listing(folder))
    (folder / "state").write_text("ha")
    seen = listing(folder)
    (folder / "state").write_text("half")
    first.save(seen)
    second.restore()
    assert (found / "state").read_text() == "whole"


def test_a_damaged_checkpoint_is_not_restored(attempt, minio, tmp_path):
    (first, folder), (second, found) = attempt(0), attempt(1)
    (folder / "state").write_text("right")
    first.save(listing(folder))
    minio.put(next(key for key in minio.keys(tmp_path.name) if key.endswith("state")), b"wrong")
    with pytest.raises(TidelaneError, match="arrived damaged"):
        second.restore()
    assert not list(found.iterdir())


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def test_a_job_that_comes_back_to_a_node_finds_only_what_it_last_had(attempt):
    first, home = attempt(0)
    write(home, "step-1/weights")
    first.save(listing(home))
    write(home, "step-9/torn")
    second, away = attempt(1)
    second.restore()
    (away / "step-1").rename(away / "step-2")
    second.save(listing(away))
    third, _ = attempt(2, home)
    third.restore()
    third.remove_outdated()
    assert [path.name for path in home.iterdir()] == ["step-2"]


def test_what_a_node_had_not_sent_stays_unless_the_job_has_saved_elsewhere(attempt):
    first, home = attempt(0)
    write(home, "step-1")
    first.save(listing(home))
    write(home, "step-2")
    second, away = attempt(1)
    second.restore()
    second.save(listing(away))
    second.renew(writing=False)
    third, _ = attempt(2, home)
    third.restore()
    third.remove_outdated()
    assert sorted(listing(home)) == ["step-1", "step-2"]


def test_the_log_says_when_a_folder_is_never_quiet_enough_to_send(attempt, monkeypatch, capsys):
    store, folder = attempt(0)
    turns = iter(range(courier.RESTLESS_LOOKS + 5))

    def job_logs(*_):
        write(folder, f"events-{(turn := next(turns, None))}")
        return turn is not None

    monkeypatch.setattr(courier, "_outlasts", job_logs)
    monkeypatch.setattr(courier.Courier, "_keep_renewing", lambda _: None)
    monkeypatch.setattr(store, "save", lambda _: None)
    courier.Courier(store, folder).accompany(0)
    assert capsys.readouterr().err.count("has not been quiet") == 1
