"""A pilot's configuration, and the batch script that carries it."""

import shlex

import msgspec

from tidelane.model.hardware import Hardware

_END = "END_OF_CONFIG"
PROFILE = "/etc/profile"


class PilotConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    tickets: tuple[str, ...]
    """One for each node."""
    hardware: Hardware
    """What was asked of Slurm on each node."""
    emulate_gpus: bool
    limit_ns: int | None
    alone_ns: int
    """How long it may stay with no work and no server before it ends itself."""
    topology: str = ""
    topology_name: str = ""
    """That of the partition, if it has one of its own."""


def batch_script(config: PilotConfig, setup: str | None, python: str) -> str:
    """Only its owner and Slurm's admins can read a script, and srun copies its input to all."""
    cpus = config.hardware.cpu_milli // 1000
    srun = ["srun", "--ntasks-per-node=1", f"--cpus-per-task={cpus}", "--export=ALL", "--wait=0"]
    srun += ["--kill-on-bad-exit=0", "--mpi=none", "--label"]
    program = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    command = f"{shlex.join(srun)} {program} -P -m tidelane.pools.slurm.pilot"
    # `module` comes from the profile, which no shell has read yet. Debian's resets PATH.
    profile = f'given_path=$PATH; . {PROFILE}; PATH="$given_path:$PATH"\n' if setup else ""
    # Slurm may send SIGTERM to all of a script's descendants, and srun answers it by killing its
    # tasks with no grace. So srun leaves the family, and the script waits on its output.
    return (
        f"#!/bin/bash\n{profile}set -e\n{setup or ''}\n"
        f"(setsid {command} 2>&1 <<'{_END}' &) | cat\n"
        f"{msgspec.json.encode(config).decode()}\n{_END}\n"
    )
