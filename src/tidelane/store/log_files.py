"""One allocation's output on disk, in pieces, so that the middle of a long one can be dropped.

The first piece is `ID.log`, and each later one is `ID.log.OFFSET`.
"""

import os
from bisect import insort
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tidelane.model.log_pieces import LogPiece
from tidelane.model.protocol import LOG_TAIL_BYTES

PIECE_BYTES = LOG_TAIL_BYTES // 4
CHUNK_BYTES = 1 << 18


def logs_in(folder: Path) -> dict[str, list[int]]:
    """The name of each first piece, and where that log's pieces start."""
    starts: dict[str, list[int]] = {}
    with suppress(FileNotFoundError):
        for name in os.listdir(folder):
            id_, suffix, offset = name.rpartition(".log")
            if suffix:
                insort(starts.setdefault(id_ + suffix, []), int(offset[1:] or 0))
    return starts


class LogFile:
    def __init__(self, first: Path, read_from: int = 0) -> None:
        self._first = first
        self._read = read_from

    def append(self, offset: int, data: bytes, after_gap: bool) -> int | None:
        """Returns where the copy ends, if the data does not go on from there."""
        self._first.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._first.touch()
        starts = self._starts()
        end = self.end(starts)
        if (offset > end and not after_gap) or offset + len(data) < end:
            return end
        if offset > end or end - starts[-1] >= PIECE_BYTES:
            end = max(offset, end)
            starts.append(end)
            for start in starts[1:]:
                if start < end - LOG_TAIL_BYTES:
                    self._piece(start).unlink()
        with self._piece(starts[-1]).open("ab") as file:
            file.write(data[end - offset :])
        return None

    def end(self, starts: Sequence[int]) -> int:
        return starts[-1] + self._piece(starts[-1]).stat().st_size

    def news(self, starts: Sequence[int] = ()) -> Iterator[LogPiece]:
        """What has been added since the last call. `starts`, from `logs_in`, spares a listing."""
        for start in starts or self._starts():
            with suppress(FileNotFoundError), self._piece(start).open("rb") as file:
                self._read = max(self._read, start)
                file.seek(self._read - start)
                while data := file.read(CHUNK_BYTES):
                    offset, self._read = self._read, self._read + len(data)
                    yield LogPiece(self._first.stem, offset, data)

    def _piece(self, start: int) -> Path:
        return Path(f"{self._first}.{start}") if start else self._first

    def _starts(self) -> list[int]:
        prefix = f"{self._first.name}."
        later = (name for name in os.listdir(self._first.parent) if name.startswith(prefix))
        return sorted((0, *(int(name.removeprefix(prefix)) for name in later)))
