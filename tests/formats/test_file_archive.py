import io
import os
import tarfile

import pytest

from tidelane.formats.file_archive import extract
from tidelane.model.errors import TidelaneError

FOLDER, LINK, HARD_LINK = tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def archive(*entries):
    """Of a folder. An entry is a name with bytes, or with a type and what it links to."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, kind, *goal in ((".", FOLDER), *entries):
            entry = tarfile.TarInfo(name)
            if kind not in (FOLDER, LINK, HARD_LINK, tarfile.FIFOTYPE):
                entry.size = len(kind)
            else:
                entry.type, entry.linkname = kind, "".join(goal)
            tar.addfile(entry, io.BytesIO(kind) if entry.size else None)
    return io.BytesIO(packed.getvalue())


@pytest.fixture
def copy(tmp_path):
    """A target that has a link of its own to a folder beside it."""
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside/file").write_text("untouched")
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/old").symlink_to("../beside")
    yield tmp_path / "copy"
    assert sorted(os.listdir(tmp_path)) == ["beside", "copy"]
    assert [file.read_text() for file in (tmp_path / "beside").iterdir()] == ["untouched"]


@pytest.mark.parametrize(
    "entry",
    [
        ("../beside/file", b"x"),
        ("./a/../../file", b"x"),
        ("old/file", b"x"),
        ("old/new", FOLDER),
        ("old", FOLDER),
        ("twin", HARD_LINK, "old/file"),
        ("twin", HARD_LINK, "../beside/file"),
    ],
)
def test_a_path_that_leaves_the_target_stops_the_copy(copy, entry):
    with pytest.raises(TidelaneError, match="outside"):
        extract(archive(entry), copy, 1)


def test_an_absolute_path_stops_the_copy(copy):
    with pytest.raises(TidelaneError, match="outside"):
        extract(archive((str(copy.parent / "beside/file"), b"x")), copy, 1)


def test_only_links_that_stay_inside_are_made(copy):
    links = {"a/up": "..", "a/near": "../f", "out": "../beside", "round": "a/up/..", "root": "/"}
    entries = ((name, LINK, goal) for name, goal in links.items())

    copied = extract(
        archive(("f", b"x"), ("a", FOLDER), *entries, ("p", tarfile.FIFOTYPE)), copy, 1
    )

    assert (copy / "a/near").read_text() == "x"
    assert copied.skipped == ["out", "round", "root", "p"]


def test_a_file_takes_the_place_of_a_link_and_is_not_written_through_it(copy):
    (copy / "name").symlink_to("../beside/file")

    extract(archive(("name", b"new"), ("twin", HARD_LINK, "name")), copy, 1)

    assert (copy / "name").read_text() == (copy / "twin").read_text() == "new"


def test_a_copy_that_is_cut_short_or_too_large_leaves_the_old_file(copy):
    (copy / "model").write_text("old")
    whole = archive(("model", bytes(2 << 20)))

    with pytest.raises(TidelaneError, match="damaged"):
        extract(io.BytesIO(whole.getvalue()[: 1 << 20]), copy, 10)
    with pytest.raises(TidelaneError, match="above the limit of 1MiB"):
        extract(whole, copy, 1)

    assert ((copy / "model").read_text(), sorted(os.listdir(copy))) == ("old", ["model", "old"])
