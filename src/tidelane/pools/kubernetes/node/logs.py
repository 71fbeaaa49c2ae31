"""Copying containers' output from the files that the runtime writes into a task's log."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tidelane.pools.kubernetes.client.objects import Pod

CHUNK_BYTES = 1 << 18
"""Copied at a time, which takes about a millisecond of the loop that the reflex runs on."""


class Tail:
    """Files stay open, so that their ends can be read after the kubelet has removed them."""

    def __init__(self, root: Path, target: Path, offsets: dict[int, int]) -> None:
        self._root, self._target = root, target
        self.offsets = offsets
        """By inode."""
        self._open: dict[int, BinaryIO] = {}

    def look_for(self, pod: Pod) -> None:
        folder = self._root / f"{pod.metadata.namespace}_{pod.name}_{pod.uid}"
        containers = (*pod.spec.init_containers, *pod.spec.containers)
        for path in (p for c in containers for p in sorted((folder / c.name).glob("*.log"))):
            with suppress(OSError):
                if (inode := path.stat().st_ino) not in self._open:
                    self._open[inode] = path.open("rb", buffering=0)

    def copy(self) -> bool:
        """Returns whether there was anything."""
        for inode, file in list(self._open.items()):
            removed = os.fstat(file.fileno()).st_nlink == 0
            offset = self.offsets.get(inode, 0)
            data = os.pread(file.fileno(), CHUNK_BYTES, offset)
            if whole := data[: data.rfind(b"\n") + 1]:
                with suppress(OSError), self._target.open("ab") as target:
                    target.write(b"".join(map(_text, whole.split(b"\n")[:-1])))
                self.offsets[inode] = offset + len(whole)
                return True
            if removed:
                self._open.pop(inode).close()
                self.offsets.pop(inode, None)
        return False

    def close(self) -> None:
        for file in self._open.values():
            file.close()


def _text(line: bytes) -> bytes:
    """A line is `TIME STREAM TAG TEXT`, and the tag P marks text that goes on in the next."""
    _, _, tag, text = (*line.split(b" ", 3), b"", b"", b"")[:4]
    return text if tag.startswith(b"P") else text + b"\n"
