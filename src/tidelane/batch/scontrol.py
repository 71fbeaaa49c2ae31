"""The two things that scripts ask of `scontrol`: their host names, and to be requeued."""

from __future__ import annotations

import os
import sys

from tidelane.batch import link
from tidelane.batch.plan import FOLDER_VARIABLE, BatchPlan


def main(words: list[str]) -> int:
    plan = BatchPlan.load(os.environ[FOLDER_VARIABLE])
    if words[:1] == ["show"] and words[1:2] in (["hostname"], ["hostnames"]):
        hosts = {name: plan.hosts()[rank] for rank, name in enumerate(plan.nodes)}
        for name in ",".join(words[2:] or plan.nodes).split(","):
            print(hosts.get(name, name))
        return 0
    if words[:1] == ["requeue"] and words[1:] and words[1] in _own_ids(plan.env):
        if not plan.requeue:
            print("scontrol: this job was submitted with --no-requeue.", file=sys.stderr)
            return 1
        first = link.call(*plan.endpoints[0], f"task {plan.key}")
        first.send(requeue=True)
        first.receive()
        return 0
    print(
        'scontrol: under Tidelane there is only "show hostnames" and "requeue $SLURM_JOB_ID".',
        file=sys.stderr,
    )
    return 1


def _own_ids(env: dict[str, str]) -> tuple[str, str]:
    return env["SLURM_JOB_ID"], f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}"
