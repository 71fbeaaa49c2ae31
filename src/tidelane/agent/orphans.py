"""Finding a job's processes when their shim is gone. Shims import this, so it stays light.

A daemon may leave its parent, its session and its environment behind, and only root can make
cgroups. So each job also carries a random mark as its soft limit on file locks. Linux has ignored
that limit since 2.4.25, every process inherits it, and /proc shows it.
"""

import os
import resource
import signal
import time
from contextlib import suppress
from typing import Any

from tidelane.agent.process_tree import read_proc, signal_one, stat_fields

_RLIMIT_LOCKS = 10
_POLL_S = 0.02


def new_mark() -> int:
    return 1 << 61 | int.from_bytes(os.urandom(7))


def set_mark(mark: int) -> None:
    """On this process, and so on all that it starts from now on."""
    with suppress(ValueError):  # An admin has set a hard limit.
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def birth_of(pid: int) -> int:
    """It tells a process from a later one with the same number."""
    return int(stat_fields(pid)[19])


def kill(noted: dict[str, Any], groups: list[str]) -> None:
    """Returns when none is left. `noted` is what the shim wrote down, and `groups` its cgroups."""
    while found := _find(noted, groups):
        for pid in found:
            signal_one(pid, signal.SIGKILL)
        if all(map(_has_ended, found)) and not _find(noted, groups) - found:
            return
        time.sleep(_POLL_S)


def _find(noted: dict[str, Any], groups: list[str]) -> set[int]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    found: set[int] = set()
    if mark := noted.get("mark"):
        found.update(pid for pid in pids if b" %d " % mark in read_proc(pid, "limits"))
    for group in groups:
        with suppress(OSError), open(f"{group}/cgroup.procs") as file:
            found.update(map(int, file))
    if "child" in noted and birth_of(noted["child"]) == noted["child_born"]:
        found.add(noted["child"])
    # Their children and the members of their sessions, for a job that has no mark.
    kin = {pid: {int(f[1]), int(f[3])} for pid in pids if (f := stat_fields(pid))}
    found &= kin.keys()
    while more := {pid for pid in kin.keys() - found if kin[pid] & found}:
        found |= more
    return found - {os.getpid()}


def _has_ended(pid: int) -> bool:
    """A process whose first thread has ended shows as a zombie while its others run."""
    fields = stat_fields(pid)
    return fields[0] in b"ZX" and int(fields[17]) <= 1
