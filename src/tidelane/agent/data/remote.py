"""What a fetch needs of a bucket or a repository."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from tidelane.model.errors import TidelaneError

CHUNK_BYTES = 1 << 20


class Cut(TidelaneError):
    """The connection failed or broke. Asking again may work."""


class RemoteFile(NamedTuple):
    name: str
    """Its path below the source's location."""
    size: int
    tag: str
    """Changes whenever its content does."""


class Remote(Protocol):
    """Its methods raise `TidelaneError` with a reason that any user may read."""

    def files(self) -> list[RemoteFile]: ...

    def read(self, file: RemoteFile, offset: int) -> Iterator[bytes]: ...

    def matches(self, file: RemoteFile, path: Path) -> bool | None:
        """Whether the bytes at `path` have the file's checksum; None if it has none."""


def digest_of(path: Path, algorithm: str, prefix: bytes = b"") -> str:
    with path.open("rb") as file:
        begun = hashlib.new(algorithm, prefix, usedforsecurity=False)
        return hashlib.file_digest(file, lambda: begun).hexdigest()


def check_inside(name: str) -> None:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise TidelaneError(f"{name[:200]!r} cannot be the name of a file. Rename it")
