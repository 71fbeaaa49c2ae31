"""Holding a job to the CPU and memory that it booked. Shims import this, so it stays light."""

import os
from contextlib import suppress

ROOT = "/sys/fs/cgroup"
PERIOD_US = 100_000
_LEAST_QUOTA_US = 1000


def plan(name: str, cpu_milli: int, memory_mib: int) -> dict[str, dict[str, str]]:
    """The control groups that a job needs, each with what to write to its files."""
    quota_us, size = max(cpu_milli * PERIOD_US // 1000, _LEAST_QUOTA_US), str(memory_mib << 20)
    if os.path.exists(f"{ROOT}/cgroup.controllers"):
        limits = {"cpu.max": f"{quota_us} {PERIOD_US}"} if cpu_milli else {}
        if memory_mib:
            limits |= {"memory.max": size, "memory.swap.max": "0"}
        # Beside the agent's group and not in it, since a group with processes can have no limits.
        return {f"{ROOT}/{name}": limits} if limits else {}
    groups = {}
    if cpu_milli:
        groups[_below_own("cpu", name)] = {"cpu.cfs_quota_us": str(quota_us)}
    if memory_mib:
        limits = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        groups[_below_own("memory", name)] = limits
    return groups


def make(groups: dict[str, dict[str, str]]) -> None:
    for group, limits in groups.items():
        os.mkdir(group)
        if "cpu.max" in limits and not os.path.exists(f"{group}/cpu.max"):
            _write(f"{ROOT}/cgroup.subtree_control", "+cpu")
        for name, value in limits.items():
            if os.path.exists(f"{group}/{name}") or "sw" not in name:  # Swap may be uncounted.
                _write(f"{group}/{name}", value)


def enter(groups: list[str]) -> None:
    for group in groups:
        _write(f"{group}/cgroup.procs", str(os.getpid()))


def ran_out_of_memory(groups: list[str]) -> bool:
    for path in (f"{g}/{name}" for g in groups for name in ("memory.events", "memory.oom_control")):
        with suppress(OSError), open(path) as file:
            if any(line.startswith("oom_kill ") and int(line.split()[1]) for line in file):
                return True
    return False


def remove(groups: list[str]) -> None:
    for group in groups:
        with suppress(OSError):
            os.rmdir(group)


def _below_own(controller: str, name: str) -> str:
    with open("/proc/self/cgroup") as file:
        rows = [line.rstrip("\n").split(":", 2) for line in file]
    own = next((path for _, names, path in rows if controller in names.split(",")), "")
    # In a container the mount may already begin at its own group.
    parent = f"{ROOT}/{controller}{own}".rstrip("/")
    return f"{parent if os.path.isdir(parent) else f'{ROOT}/{controller}'}/{name}"


def _write(path: str, value: str) -> None:
    with open(path, "w") as file:
        file.write(value)
