"""The settings that the server gives each member of a script's gang."""

from __future__ import annotations

import json
import os
from itertools import groupby
from types import SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls):
        """Only the type checker needs the real one."""
        return cls


PLAN_VARIABLE = "TIDELANE_BATCH_PLAN"
FOLDER_VARIABLE = "TIDELANE_BATCH_FOLDER"
REQUEUE_WAIT_S = 600
"""How long to wait for the scheduler after losing a member, since it requeues the whole gang."""


@dataclass
class BatchPlan(SimpleNamespace):
    script: str
    arguments: list[str]
    path: str
    """The submitter's PATH, which is kept from the runner so that it starts the node's Python."""
    nodes: list[str]
    tasks: list[int]
    """On each node."""
    gpus_per_task: int
    bind_gpus: bool
    input: str
    output: str
    error: str
    append: bool
    requeue: bool
    requeue_code: int
    signal: str
    signal_after_s: float
    signal_script: bool
    key: str
    port: int
    """Where the first member waits for the others."""
    gpus: int
    """On each node."""
    servers: list[str]
    token: str
    """With which Slurm's commands call those servers."""
    certificates: str
    image: str
    volumes: list[str]

    # Each member completes the rest, for `srun` and `scontrol`.
    endpoints: list[tuple[str, int]]
    """The address at which each member accepts tasks."""
    env: dict[str, str]
    """What the script starts with, so that `srun` can tell what the script has changed."""

    def dumps(self) -> str:
        return json.dumps(vars(self))

    def save(self, folder: str) -> None:
        with open(os.path.join(folder, "plan.json"), "w") as file:
            file.write(self.dumps())

    @classmethod
    def load(cls, folder: str) -> BatchPlan:
        with open(os.path.join(folder, "plan.json")) as file:
            return cls(**json.load(file))

    def hosts(self) -> list[str]:
        """Addresses, since a name need not resolve. Names tell apart nodes that share one."""
        hosts: list[str] = []
        for rank, (address, _) in enumerate(self.endpoints):
            hosts.append(self.nodes[rank] if address in hosts else address)
        return hosts


def spread(tasks: int, nodes: int, max_per_node: int = 0) -> list[int]:
    """Tasks for each node: evenly, or filling the first nodes to a limit and leaving none empty."""
    if not max_per_node:
        return [tasks // nodes + (rank < tasks % nodes) for rank in range(nodes)]
    counts = []
    for rank in range(nodes):
        counts.append(min(max_per_node, tasks - (nodes - rank - 1)))
        tasks -= counts[-1]
    return counts


def compressed(counts: list[int]) -> str:
    """`2(x3),1`, as in SLURM_TASKS_PER_NODE."""
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
