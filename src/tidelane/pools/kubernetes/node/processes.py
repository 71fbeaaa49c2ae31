"""A pod's processes, found through its cgroup, from the node's own process namespace."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tidelane.agent.process_tree import signal_one

MAX_DEPTH = 6
MAX_PASSES = 16


def find_cgroup(root: Path, uid: str) -> str | None:
    """The kubelet calls it `podUID`, or under systemd `kubepods-CLASS-podUID.slice`."""
    endings = (f"pod{uid}", f"pod{uid.replace('-', '_')}.slice")
    level = [str(root / "pids" if (root / "pids").is_dir() else root)]  # Version 1, or else 2.
    for _ in range(MAX_DEPTH):
        level = [child for folder in level for child in _folders(folder)]
        if found := next((folder for folder in level if folder.endswith(endings)), None):
            return found
    return None


def pids_in(cgroup: str) -> list[int]:
    """With those that `kubectl exec` started, which a walk from the first process would miss."""
    pids: list[int] = []
    with suppress(OSError), open(f"{cgroup}/cgroup.procs", "rb", buffering=0) as file:
        pids += filter(None, map(int, file.readall().split()))  # Another namespace's read as 0.
    # CRI-O keeps each container's monitor in the pod's cgroup, and the kubelet needs it awake.
    children = (child for child in _folders(cgroup) if "/crio-conmon-" not in child)
    return pids + [pid for child in children for pid in pids_in(child)]


def signal_all(cgroups: Iterable[str], number: int) -> list[int]:
    """Again until none is new, since a process may fork just before the signal reaches it."""
    cgroups, reached = list(cgroups), list[int]()
    for _ in range(MAX_PASSES):
        new = {pid for cgroup in cgroups for pid in pids_in(cgroup)}.difference(reached)
        if not new:
            break
        for pid in new:
            signal_one(pid, number)
        reached += new
    return reached


def _folders(parent: str) -> list[str]:
    try:
        with os.scandir(parent) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
