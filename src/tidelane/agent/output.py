"""A task's log on its node, of which only the tail takes up disk space."""

import ctypes
import os

from tidelane.model.protocol import LOG_TAIL_BYTES, LogChunk

CHUNK_BYTES = 1 << 18
_PUNCH_HOLE_KEEPING_SIZE = 3


def next_chunk(allocation: str, path: str, offset: int) -> LogChunk | None:
    """What follows `offset` or, if that is too far back, the start of the tail."""
    size = os.stat(path).st_size
    if size <= offset:
        return None
    tail = max(size - LOG_TAIL_BYTES, 0)
    with open(path, "r+b") as file:
        start = max(offset, tail)
        data = os.pread(file.fileno(), CHUNK_BYTES, start)
        if tail:
            # The job holds the file open, so it cannot be cut. A hole frees the space all the same.
            span = ctypes.c_int64(0), ctypes.c_int64(tail)
            ctypes.CDLL(None).fallocate(file.fileno(), _PUNCH_HOLE_KEEPING_SIZE, *span)
    return LogChunk(allocation, start, data, after_gap=start > offset)
