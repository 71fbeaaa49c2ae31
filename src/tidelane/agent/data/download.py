"""Bringing one file from a remote, from where the last attempt stopped."""

import os
from collections.abc import Callable
from pathlib import Path

from tidelane.agent.data.remote import Cut, Remote, RemoteFile
from tidelane.model.errors import TidelaneError


def download(
    remote: Remote,
    file: RemoteFile,
    path: Path,
    is_right: Callable[[Path], bool],
    on_progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Returns when `path` is whole, checked and on the disk. A damaged one is fetched once more."""
    for _ in range(2):
        _append_the_rest(remote, file, path, on_progress)
        if path.stat().st_size == file.size and is_right(path):
            return
        path.unlink()
    raise TidelaneError(f"{file.name[:200]} arrived damaged twice: its checksum is wrong")


def _append_the_rest(
    remote: Remote, file: RemoteFile, path: Path, on_progress: Callable[[int], None]
) -> None:
    """A connection that breaks is opened again, for as long as each one brings something."""
    with path.open("ab") as out:
        while (offset := out.tell()) < file.size:
            try:
                for chunk in remote.read(file, offset):
                    out.write(chunk)
                    on_progress(out.tell())
                    if out.tell() > file.size:
                        break
            except Cut:
                if out.tell() == offset:
                    raise
            if out.tell() == offset:
                break
        out.flush()
        os.fsync(out.fileno())
