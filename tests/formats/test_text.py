import pytest

from tidelane.formats.text import MIB, read_text
from tidelane.model.errors import Refused

TEXT = "name: a\nrun: cat /data/café.txt\n"


@pytest.fixture
def read(tmp_path):
    def read(data):
        (path := tmp_path / "job.yaml").write_bytes(data)
        return read_text(path, MIB)

    return read


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_read_without_remark(read, encoding, caplog):
    assert read(TEXT.encode(encoding)) == TEXT
    assert not caplog.records


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode() + b"# it\x92s a comment\n",
        TEXT.replace("\n", "\r").encode() + b"# \xe9\r",
        b"\xef\xbb\xbfname: a\nrun: b\n# \xe9\n",
        b"name: a\nrun: b\n# \x81\n",
        TEXT.encode("utf-16") + b"\x00\xd8a\x00",
        TEXT.encode("utf-16") + b"a",
    ],
    ids=["beside UTF-8", "CR line ends", "after a mark", "not in 1252", "surrogate", "cut short"],
)
def test_a_stray_byte_is_refused_with_its_line(read, data):
    with pytest.raises(Refused) as refusal:
        read(data)

    assert refusal.value.problems[0].place.endswith("job.yaml:3")


def test_windows_1252_is_read_with_a_warning_since_other_code_pages_look_the_same(read, caplog):
    assert read(TEXT.encode("cp1252")) == TEXT
    [warning] = caplog.messages
    assert "job.yaml:2" in warning
    assert "Windows-1252" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "#a", "1€", "# coding: latin-1\né", '<?xml encoding="koi8-r"?>é', "a\x1b[0m“b”"]
)
def test_neither_shortness_nor_what_a_text_says_of_itself_changes_it(read, text, encoding, caplog):
    assert read(text.encode(encoding)) == text
    assert all("Windows-1252" in message for message in caplog.messages)


def test_damaged_big_endian_text_is_not_read_in_the_other_order(read):
    with pytest.raises(Refused, match=r"job\.yaml:3"):
        read(f"\ufeff{TEXT}".encode("utf-16-be") + b"\xd8\x00\x00a")
