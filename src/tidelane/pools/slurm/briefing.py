"""What a pilot is told, and the batch script that tells it."""

import shlex

import msgspec

from tidelane.model.hardware import Hardware

_END = "END_OF_BRIEFING"


class Briefing(msgspec.Struct, frozen=True, omit_defaults=True):
    tickets: tuple[str, ...]
    """One for each node."""
    hardware: Hardware
    """What was asked of Slurm on each node."""
    emulate_gpus: bool
    limit_ns: int | None
    alone_ns: int
    """How long it may stay with no work and no server before it ends itself."""
    topology: str = ""


def batch_script(briefing: Briefing, setup: str | None, python: str) -> str:
    """Only its owner and Slurm's admins can read a script, and srun copies its input to all."""
    cpus = briefing.hardware.cpu_milli // 1000
    srun = ["srun", "--ntasks-per-node=1", f"--cpus-per-task={cpus}", "--export=ALL", "--wait=0"]
    srun += ["--kill-on-bad-exit=0", "--mpi=none", "--label"]
    command = shlex.join([*srun, python, "-P", "-m", "tidelane.pools.slurm.pilot"])
    # Slurm may send SIGTERM to all of a script's descendants, and srun answers it by killing its
    # tasks with no grace. So srun leaves the family, and the script waits on its output.
    return (
        f"#!/bin/bash\nset -e\n{setup or ''}\n"
        f"(setsid {command} 2>&1 <<'{_END}' &) | cat\n"
        f"{msgspec.json.encode(briefing).decode()}\n{_END}\n"
    )
