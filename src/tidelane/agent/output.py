"""A task's log on its node, of which only the tail takes up disk space."""

import os
from contextlib import suppress
from pathlib import Path

from tidelane.agent import log_pipe
from tidelane.model.protocol import LOG_TAIL_BYTES, LogChunk

CHUNK_BYTES = 1 << 18


def next_chunk(allocation: str, path: str, offset: int) -> LogChunk | None:
    """What follows `offset` or, if that is too far back, the start of what is kept."""
    size = os.stat(path).st_size
    if size <= offset:
        return None
    with open(path, "r+b") as file:
        if size > LOG_TAIL_BYTES:
            log_pipe.trim(file.fileno(), LOG_TAIL_BYTES)
        start, data = max(offset, size - LOG_TAIL_BYTES), b""
        # The shim may trim at any moment, and a hole reads as zeros. So look again after reading.
        while (kept := os.lseek(file.fileno(), start, os.SEEK_DATA)) != start or not data:
            start = kept
            if not (data := os.pread(file.fileno(), CHUNK_BYTES, start)):
                return None
    return LogChunk(allocation, start, data, after_gap=start > offset)


def trim(path: Path) -> None:
    """For logs that no shim trims: those of pods, and of jobs that an earlier release started."""
    with suppress(OSError), path.open("r+b") as file:
        log_pipe.trim(file.fileno(), LOG_TAIL_BYTES)
