import io
import tarfile

import pytest

from tidelane.formats import workdir_archive
from tidelane.model.errors import Refused, TidelaneError


def test_an_archive_that_is_nested_too_deep_is_refused_before_it_is_written(tmp_path):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a/" * 1200 + "f"))

    with pytest.raises(TidelaneError, match="deep"):
        workdir_archive.unpack(packed.getvalue(), tmp_path / "copy")
    assert not any((tmp_path / "copy").iterdir())


def test_a_folder_that_is_nested_too_deep_is_refused_at_upload(tmp_path):
    (tmp_path / ("a/" * 300)).mkdir(parents=True)

    with pytest.raises(Refused, match="deep"):
        workdir_archive.pack(tmp_path)
