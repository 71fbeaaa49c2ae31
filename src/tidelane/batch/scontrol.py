"""`scontrol` inside a job. What concerns only the job itself works while the server is down."""

from __future__ import annotations

import signal
import sys

from tidelane.batch import link, remote
from tidelane.batch.plan import BatchPlan


def main(plan: BatchPlan, server: remote.Server, words: list[str]) -> int:
    verb, rest = "".join(words[:1]), words[1:]
    if verb == "show" and rest[:1] in (["hostname"], ["hostnames"]):
        return _show_hostnames(plan, server, ",".join(rest[1:] or plan.nodes))
    if verb == "requeue" and len(rest) == 1 and rest[0] in _own_ids(plan.env):
        if not plan.requeue:
            print("scontrol: this job was submitted with --no-requeue.", file=sys.stderr)
            return 1
        # The job's SIGTERM may come before the answer, and tools take that death for a failure.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return _order(plan, requeue=True)
    if verb == "signal" and len(rest) == 2 and rest[0].isdecimal():  # On behalf of scancel.
        return _order(plan, signal=int(rest[0]), to=rest[1])
    return remote.main(server, "scontrol", words)


def _show_hostnames(plan: BatchPlan, server: remote.Server, hostlist: str) -> int:
    names = hostlist.split(",")
    if "[" in hostlist:
        try:
            code, _, errors, output = server.run("scontrol", ["show", "hostnames", hostlist])
        except remote.Failure as failure:
            code, errors = b"1", f"scontrol: error: {failure}\n".encode()
        if int(code):
            sys.stderr.buffer.write(errors)
            return 1
        names = output.decode().split()
    hosts = {name: plan.hosts()[rank] for rank, name in enumerate(plan.nodes)}
    for name in names:
        print(hosts.get(name, name))
    return 0


def _order(plan: BatchPlan, **order: object) -> int:
    first = link.call(*plan.endpoints[0], f"task {plan.key}")
    first.send(b"", **order)
    first.receive()
    return 0


def _own_ids(env: dict[str, str]) -> tuple[str, str]:
    return env["SLURM_JOB_ID"], f"{env.get('SLURM_ARRAY_JOB_ID')}_{env.get('SLURM_ARRAY_TASK_ID')}"
