"""A workload's output in pieces that say where they belong, so that a reader can go on after a cut.

Each attempt of each member has a log of its own, and they grow side by side. One offset into all
of them together would mean something else each time.
"""

from itertools import islice

from msgspec import Struct

MAX_POSITIONS = 100
"""What a reader tells the server. Of its other logs it drops what is sent again."""


class LogPiece(Struct, frozen=True):
    log: str
    """The id of the allocation that wrote it."""
    offset: int
    data: bytes


class LogReader:
    def __init__(self) -> None:
        self._ends: dict[str, int] = {}
        """The log that was written last comes last."""

    def news(self, piece: LogPiece) -> bytes:
        """What it has not seen of a piece, with a note of any gap before that."""
        end = self._ends.pop(piece.log, 0)
        self._ends[piece.log] = max(end, piece.offset + len(piece.data))
        if piece.offset > end:
            return b"\n[tidelane: %d bytes are left out here]\n" % (piece.offset - end) + piece.data
        return piece.data[end - piece.offset :]

    def positions(self) -> list[str]:
        latest = islice(reversed(self._ends.items()), MAX_POSITIONS)
        return [f"{log}:{end}" for log, end in latest]
