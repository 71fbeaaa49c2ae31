"""Slurm's commands inside a job. Those that concern the cluster go to the server."""

from __future__ import annotations

import os
import sys

from tidelane.batch.plan import FOLDER_VARIABLE, BatchPlan

COMMANDS = (
    "sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun",
)  # fmt: skip


def main(command: str, *given: str) -> int:
    words = list(given)
    if command == "srun":
        from tidelane.batch import srun

        return srun.main(words)
    if command == "salloc":
        print("salloc: error: this is a job already. Use srun, or sbatch.", file=sys.stderr)
        return 1
    from tidelane.batch import remote

    plan = BatchPlan.load(os.environ.pop(FOLDER_VARIABLE))
    server = remote.Server(plan.servers, plan.token, ca_text=plan.certificates)
    if command == "scontrol":
        from tidelane.batch import scontrol

        return scontrol.main(plan, server, words)
    return remote.main(server, command, words)
