"""Signalling a tree of processes. A process group is not enough: torchrun's workers leave it."""

import os
from collections.abc import Callable
from contextlib import suppress

_LAST_PID = "/proc/sys/kernel/ns_last_pid"
_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_parents: dict[int, tuple[int, int]] = {}
"""The inode and parent of each process at the last scan, where the kernel lists no children."""
_children: dict[int, list[int]] = {}
_last_pids = (b"", b"")
"""The newest process id at each of the last two scans."""


def descendants(root: int, visit: Callable[[int], None] | None = None) -> list[int]:
    """Parents first. Each is visited before its children are listed, so a stopped one adds none."""
    children_of = _listed_children if _KERNEL_LISTS_CHILDREN else _scanned_children
    # A signal to a process that has gone does no harm, so for a visit only births call for a scan.
    if not _KERNEL_LISTS_CHILDREN and (visit is None or _any_born()):
        _scan()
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
    return read_proc(pid, "stat").rpartition(b")")[2].split() or [b"X", *[b"0"] * 50]


def read_proc(pid: int, name: str) -> bytes:
    """A file of `/proc/PID`; empty if the process has gone."""
    return _read(f"/proc/{pid}/{name}")


def _listed_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(c) for t in threads for c in _read(f"/proc/{pid}/task/{t}/children").split()]


def _scanned_children(pid: int) -> list[int]:
    return list(_children.get(pid, ()))


def _any_born() -> bool:
    """A process has its id a moment before it is listed, so one scan is not proof."""
    last_pid = _read(_LAST_PID)
    return not last_pid or _last_pids != (last_pid, last_pid)


def _scan() -> None:
    """Reading every process's parent would take most of a pause, so only changes are read.

    The inode tells a process from an earlier one with the same number. A parent changes only when
    it ends, and until it is reaped it still links its children to the tree.
    """
    global _parents, _children, _last_pids
    _last_pids = _last_pids[1], _read(_LAST_PID)
    with os.scandir("/proc") as entries:
        inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
    known = {pid: was[1] for pid, was in _parents.items() if inodes.get(pid) == was[0]}
    parents: dict[int, tuple[int, int]] = {}
    children: dict[int, list[int]] = {}
    for pid, inode in inodes.items():
        parent = known.get(pid)
        if parent is None or (parent and parent not in known):
            parent = int(stat_fields(pid)[1])
        parents[pid] = inode, parent
        children.setdefault(parent, []).append(pid)
    _parents, _children = parents, children


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
