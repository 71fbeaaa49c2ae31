"""A job's output on its way to its log. Shims import this, so it stays light.

The job writes to a pipe and not to the file. Opening `/dev/stderr` opens the stream's target anew,
which would truncate a file, and would be refused to a job that runs as another user.
"""

import ctypes
import os
import time
from contextlib import suppress

MIB = 1 << 20
MAX_UNWRITTEN_BYTES = MIB
"""Held in memory while the disk is full. Beyond that the job waits, so that no line is lost."""
RESERVE_BYTES = 64 << 10
"""Disk space that is taken ahead of need, so that a job's last lines fit on a full disk."""
RETRY_S = 0.1

_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_libc = ctypes.CDLL(None)


class LogPipe:
    def __init__(self, source: int, path: str, tail_bytes: int = 0) -> None:
        """`source` is the pipe's reading end. Without `tail_bytes` the log is never trimmed."""
        os.set_blocking(source, False)
        self._source, self._tail_bytes = source, tail_bytes
        self.file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._unwritten = b""
        self._reserved_to = self._trimmed_at = 0
        self._manage_space()

    def fileno(self) -> int:
        return self._source

    @property
    def is_full(self) -> bool:
        return len(self._unwritten) >= MAX_UNWRITTEN_BYTES

    def copy(self) -> None:
        """Move what the pipe holds now to the log, or as much as the disk takes."""
        if not self.is_full:
            self._read()
        self._write()

    def drain(self, within_s: float) -> None:
        """For when the job has ended. A full disk gets so long to take the rest."""
        deadline_s = time.monotonic() + within_s
        self._read()
        self._write()
        while self._unwritten and time.monotonic() < deadline_s:
            time.sleep(RETRY_S)
            self._write()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            self._unwritten += os.read(self._source, MIB)

    def _write(self) -> None:
        with suppress(OSError):
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self.file, self._unwritten) :]
                self._manage_space()

    def _manage_space(self) -> None:
        size = os.fstat(self.file).st_size
        if self._tail_bytes and size >= self._trimmed_at + MIB:
            self._trimmed_at = size
            trim(self.file, self._tail_bytes)
        if size + RESERVE_BYTES // 2 > self._reserved_to:
            reserved = _fallocate(self.file, _KEEP_SIZE, size, RESERVE_BYTES)
            self._reserved_to = size + RESERVE_BYTES * reserved


def trim(file: int, tail_bytes: int) -> None:
    """Free the start of a log, by a hole, so that offsets stay as they are.

    No log keeps more than its disk has free, so logs leave space however many there are.
    """
    disk = os.fstatvfs(file)
    kept = min(tail_bytes, max(disk.f_bavail * disk.f_frsize, MIB))
    # Whole blocks only, since a part of one would be filled with zeros.
    if (end := (os.fstat(file).st_size - kept) // MIB * MIB) > 0:
        _fallocate(file, _PUNCH_HOLE | _KEEP_SIZE, 0, end)


def _fallocate(file: int, mode: int, offset: int, length: int) -> bool:
    return not _libc.fallocate(file, mode, ctypes.c_int64(offset), ctypes.c_int64(length))
