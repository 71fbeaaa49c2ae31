import os

import pytest

from tidelane.agent import output
from tidelane.model.log_pieces import LogReader
from tidelane.server.controllers.retention import sweep
from tidelane.store import log_files
from tidelane.store.log_files import LogFile


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(log_files, "PIECE_BYTES", 10)
    monkeypatch.setattr(log_files, "LOG_TAIL_BYTES", 20)
    monkeypatch.setattr(output, "LOG_TAIL_BYTES", 8192)


def test_a_long_log_keeps_its_head_and_its_tail(tmp_path):
    for number in range(10):
        LogFile(tmp_path / "a.log").append(number * 10, b"%d" % number * 10, False)

    text = b"".join(map(LogReader().news, LogFile(tmp_path / "a.log").news())).decode()

    gap = "\n[tidelane: 60 bytes are left out here]\n"
    assert text == "0" * 10 + gap + "7" * 10 + "8" * 10 + "9" * 10


def test_a_chunk_that_comes_twice_or_early_does_no_harm(tmp_path):
    file = LogFile(tmp_path / "a.log")

    wanted = [
        file.append(*chunk, False) for chunk in [(0, b"ab"), (1, b"bc"), (7, b"x"), (0, b"a")]
    ]

    assert wanted == [None, None, 3, 3]
    assert b"".join(piece.data for piece in file.news()) == b"abc"


def test_a_node_that_is_far_behind_skips_to_the_tail_and_frees_the_rest(tmp_path):
    (path := tmp_path / "log").write_bytes(b"x" * (1 << 20) + b"y" * 8192)

    chunk = output.next_chunk("a", str(path), 100)

    assert (chunk.offset, chunk.data, chunk.after_gap) == (1 << 20, b"y" * 8192, True)
    assert path.stat().st_blocks * 512 < 1 << 16


@pytest.mark.parametrize(
    ("before_s", "most_bytes", "kept"),
    [(0, 300, "live old new"), (25, 300, "live new"), (0, 250, "live new"), (99, 0, "live")],
)
def test_only_the_logs_of_ended_workloads_are_swept(tmp_path, before_s, most_bytes, kept):
    for name, written_s in [("live", 10), ("old", 20), ("new", 30)]:
        LogFile(tmp_path / name / "a.log").append(0, b"x" * 100, False)
        os.utime(tmp_path / name / "a.log", (written_s, written_s))

    sweep(tmp_path, {"live"}, before_s * 10**9, most_bytes)

    assert set(os.listdir(tmp_path)) == set(kept.split())


def test_one_listing_finds_the_pieces_of_every_log(tmp_path):
    for name in ("a.log", "a.log.100", "a.log.20", "b.log"):
        (tmp_path / name).touch()

    assert log_files.logs_in(tmp_path) == {"a.log": [0, 20, 100], "b.log": [0]}
    assert log_files.logs_in(tmp_path / "none") == {}
