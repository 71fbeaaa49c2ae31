"""Holding a job to the CPU and memory that it booked. Shims import this, so it stays light."""

import os
import subprocess
from contextlib import suppress

ROOT = "/sys/fs/cgroup"
PERIOD_US = 100_000
SYSTEMD = "/run/systemd/system"
SCOPE = "tidelane-jobs.scope"
_MIN_QUOTA_US = 1000
_RESOURCES = {"cpu": "CPU", "memory": "memory"}


def plan(name: str, cpu_milli: int, memory_mib: int) -> dict[str, dict[str, str]]:
    """The control groups that a job needs, each with what to write to its files."""
    quota_us, size = max(cpu_milli * PERIOD_US // 1000, _MIN_QUOTA_US), str(memory_mib << 20)
    if os.path.exists(f"{ROOT}/cgroup.controllers"):
        limits = {"cpu.max": f"{quota_us} {PERIOD_US}"} if cpu_milli else {}
        if memory_mib:
            limits |= {"memory.max": size, "memory.swap.max": "0"}
        return {f"{_parent()}/{name}": limits} if limits else {}
    groups = {}
    if cpu_milli:
        groups[_below_own("cpu", name)] = {"cpu.cfs_quota_us": str(quota_us)}
    if memory_mib:
        limits = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        groups[_below_own("memory", name)] = limits
    return groups


def make(groups: dict[str, dict[str, str]]) -> tuple[list[str], list[str]]:
    """Sets each limit that it can. Returns the groups that it made, and what is not limited."""
    made, faults = list[str](), dict[str, OSError]()
    for group, limits in groups.items():
        try:
            os.mkdir(group)
        except OSError as error:
            faults |= {name.partition(".")[0]: error for name in limits}
            continue
        made.append(group)
        for name, value in limits.items():
            controller = name.partition(".")[0]
            try:
                if name in ("cpu.max", "memory.max") and not os.path.exists(f"{group}/{name}"):
                    _write(f"{os.path.dirname(group)}/cgroup.subtree_control", f"+{controller}")
                if os.path.exists(f"{group}/{name}") or "sw" not in name:  # Swap may be uncounted.
                    _write(f"{group}/{name}", value)
            except OSError as error:
                faults[controller] = error
    return made, [
        f"{_RESOURCES[controller]} is not limited here ({fault.filename}: {fault.strerror})"
        for controller, fault in faults.items()
    ]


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


def _parent() -> str:
    """Where jobs' groups are made in version 2. Under systemd, only a delegated unit is ours.

    That unit is not the agent's own: while jobs outlive the agent, their controllers stay on,
    and the kernel would let systemd start no process in its group again.
    """
    if not os.path.isdir(SYSTEMD):
        return ROOT
    scope = f"{ROOT}/system.slice/{SCOPE}"
    if not os.path.isdir(leaf := f"{scope}/idle"):
        # A scope ends with its last process, so one stays, in a leaf. `make` reports a failure.
        command = ["systemd-run", "--quiet", "--scope", "--collect", f"--unit={SCOPE}"]
        command += ["--slice=system.slice", "-pDelegate=yes", "-pTasksMax=infinity"]
        command += ["sh", "-c", "exec setsid --fork sleep infinity </dev/null >/dev/null 2>&1"]
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, cwd="/", timeout=30, check=False)
            os.mkdir(leaf)
            with open(f"{scope}/cgroup.procs") as file:
                for pid in file.read().split():
                    _write(f"{leaf}/cgroup.procs", pid)
    return scope


def _below_own(controller: str, name: str) -> str:
    with open("/proc/self/cgroup") as file:
        rows = [line.rstrip("\n").split(":", 2) for line in file]
    own = next((path for _, names, path in rows if controller in names.split(",")), "")
    # In a container the mount may already begin at its own group.
    parent = f"{ROOT}/{controller}{own}".rstrip("/")
    return f"{parent if os.path.isdir(parent) else f'{ROOT}/{controller}'}/{name}"


def _write(path: str, value: str) -> None:
    try:
        with open(path, "w") as file:
            file.write(value)
    except OSError as error:
        error.filename = path  # The kernel refuses the write, whose error names no file.
        raise
