"""Cgroup v2's files, played by a folder."""

import errno
import os

import pytest

from tidelane.agent import cgroups


@pytest.fixture
def written(tmp_path, monkeypatch):
    """A kernel that has the memory controller, switched off, and no CPU controller."""
    files = {}

    def write(path, value):
        name = os.path.basename(path)
        if value == "+cpu" or name == "cpu.max":
            raise OSError(errno.ENOENT, "No such file or directory", path)
        if name.startswith("memory.") and files.get("cgroup.subtree_control") != "+memory":
            raise OSError(errno.EACCES, "Permission denied", path)
        files[name] = value

    (tmp_path / "cgroup.controllers").write_text("memory")
    monkeypatch.setattr(cgroups, "ROOT", str(tmp_path))
    monkeypatch.setattr(cgroups, "SYSTEMD", str(tmp_path / "absent"), raising=False)
    monkeypatch.setattr(cgroups, "_write", write)
    return files


def test_memory_is_switched_on_and_limited_though_cpu_cannot_be(written, tmp_path):
    made, faults = cgroups.make(cgroups.plan("job", 500, 64))

    assert made == [f"{tmp_path}/job"]
    assert written["memory.max"] == str(64 << 20)
    assert [fault.partition(" (")[0] for fault in faults] == ["CPU is not limited here"]
