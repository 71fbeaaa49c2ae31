import io
import os
import tarfile

import pytest

from tidelane.formats import workdir_archive
from tidelane.model.errors import Refused, TidelaneError


def tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_ignore_files_are_honoured_at_every_level(tmp_path):
    files = {
        ".git/HEAD": "",
        ".gitignore": "\ufeff*.pt\r\n",
        "job/.tidelaneignore": "!seed.pt\nout/",
    }
    files |= dict.fromkeys(("job/a.py", "job/big.pt", "job/seed.pt", "job/out/x"), "text")
    work = tree(tmp_path, files) / "job"
    (work / "a.py").chmod(0o700)

    workdir_archive.unpack(workdir_archive.pack(work), copy := tmp_path / "copy")

    assert sorted(os.listdir(copy)) == [".tidelaneignore", "a.py", "seed.pt"]
    assert os.access(copy / "a.py", os.X_OK)


def test_the_same_files_give_the_same_bytes(tmp_path):
    first = workdir_archive.pack(tree(tmp_path, {"a": "text"}))
    os.utime(tmp_path / "a", (0, 0))

    assert workdir_archive.pack(tmp_path) == first


def test_a_folder_above_the_limit_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(1 << 34)

    with pytest.raises(Refused, match=r"reached at weights.*tidelaneignore"):
        workdir_archive.pack(tmp_path)


@pytest.mark.parametrize("name", ["../outside", "link/outside"])
def test_nothing_is_unpacked_outside_the_folder(tmp_path, name):
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo(name), io.BytesIO())

    with pytest.raises(TidelaneError, match="cannot unpack"):
        workdir_archive.unpack(packed.getvalue(), tmp_path / "copy")

    assert not (tmp_path / "outside").exists()
