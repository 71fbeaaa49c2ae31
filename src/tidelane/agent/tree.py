"""Signalling a tree of processes. A process group is not enough: torchrun's workers leave it."""

import os
from collections.abc import Callable
from contextlib import suppress

_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def descendants(root: int, visit: Callable[[int], None] | None = None) -> list[int]:
    """Parents first. Each is visited before its children are listed, so a stopped one adds none."""
    children_of = _listed_children if _KERNEL_LISTS_CHILDREN else _scanned_children()
    found = children_of(root)
    for pid in found:
        if visit:
            visit(pid)
        found += children_of(pid)
    return found


def signal_descendants(root: int, number: int) -> list[int]:
    return descendants(root, lambda pid: signal_one(pid, number))


def signal_one(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def is_still(pid: int) -> bool:
    """Stopped, gone, or asleep in the kernel with the stop waiting for it on the way out."""
    return stat_fields(pid)[0] in b"TtZXD"


def stat_fields(pid: int) -> list[bytes]:
    """The fields of `/proc/PID/stat` from the state on; a process that is gone reads as dead."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split() or [b"X", *[b"0"] * 50]


def _listed_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(c) for t in threads for c in _read(f"/proc/{pid}/task/{t}/children").split()]


def _scanned_children() -> Callable[[int], list[int]]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        children.setdefault(int(stat_fields(pid)[1]), []).append(pid)
    return lambda pid: list(children.get(pid, ()))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
