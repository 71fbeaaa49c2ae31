"""Where the tasks of one `srun` go, beside those of others that run at the same time."""

from __future__ import annotations

import fcntl
import json
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from tidelane.batch.plan import BatchPlan, spread


class TaskPlacement(NamedTuple):
    """The place of one task."""

    rank: int
    local: int
    gpus: list[int] | None
    """Places among the job's GPUs on that node; None for all."""


@dataclass(frozen=True)
class StepRequest:
    """What an `srun` asks for. 0 and None leave a choice to the job's own settings."""

    nodes: int = 0
    tasks: int = 0
    tasks_per_node: int = 0
    wanted: tuple[int, ...] = ()
    excluded: tuple[int, ...] = ()
    gpus: int | None = None
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    bind_gpus: bool = True
    overlap: bool = False


def reserve_placements(
    folder: str, plan: BatchPlan, request: StepRequest
) -> tuple[int, list[TaskPlacement]]:
    """The step's number and its placements, once other steps have left the GPUs that it needs.

    Raises `ValueError` if the job is too small for it.
    """
    while True:
        with open(os.path.join(folder, "steps.json"), "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            number, steps = json.loads(file.read() or "[0, []]")
            steps = [step for step in steps if os.path.exists(f"/proc/{step[0]}")]
            taken = [
                TaskPlacement(*placement) for _, placements in steps for placement in placements
            ]
            if placements := _placements(plan, request, [] if request.overlap else taken):
                booked = [] if request.overlap else [(os.getpid(), placements)]
                file.truncate(0)
                json.dump([number + 1, steps + booked], file)
                return number, placements
        time.sleep(0.1)


def _placements(
    plan: BatchPlan, request: StepRequest, taken: list[TaskPlacement]
) -> list[TaskPlacement]:
    counts = _counts(plan, request)
    ranks = [rank for rank in range(len(plan.nodes)) if rank not in request.excluded]
    ranks.sort(
        key=lambda r: (r not in request.wanted, sum(placement.rank == r for placement in taken))
    )
    if len(counts) > len(ranks):
        raise ValueError(f"it needs {len(counts)} nodes, and the job has {len(ranks)} to give")
    per_task, per_node = request.gpus_per_task, request.gpus_per_node
    if request.gpus is not None:
        per_node = -(-request.gpus // len(counts))
    if per_task is None and per_node is None and plan.gpus_per_task * max(counts) <= plan.gpus:
        per_task = plan.gpus_per_task or None
    placements = []
    for place, rank in enumerate(sorted(ranks[: len(counts)])):
        need = per_node if per_task is None else per_task * counts[place]
        if (need or 0) > plan.gpus:
            raise ValueError(f"it needs {need} GPUs on a node, and the job has {plan.gpus}")
        used = {
            gpu for placement in taken if placement.rank == rank for gpu in placement.gpus or ()
        }
        free = [gpu for gpu in range(plan.gpus) if gpu not in used]
        if (need or 0) > len(free):
            return []
        for local in range(counts[place]):
            gpus = None if need is None else free[:need]
            if per_task and request.bind_gpus:
                gpus = free[local * per_task :][:per_task]
            placements.append(TaskPlacement(rank, local, gpus))
    return placements


def _counts(plan: BatchPlan, request: StepRequest) -> list[int]:
    """How many tasks each of the step's nodes gets."""
    nodes = request.nodes or len(request.wanted) or len(plan.nodes) - len(set(request.excluded))
    if nodes < 1:
        raise ValueError("it excludes every node of the job")
    if request.tasks:
        nodes = min(nodes, request.tasks)
        if request.tasks_per_node and not request.nodes:
            nodes = min(nodes, -(-request.tasks // request.tasks_per_node))
        if request.tasks > nodes * (request.tasks_per_node or request.tasks):
            raise ValueError(f"{request.tasks} tasks are more than --ntasks-per-node allows")
        return spread(request.tasks, nodes, request.tasks_per_node)
    if request.tasks_per_node:
        return [request.tasks_per_node] * nodes
    return plan.tasks if nodes == len(plan.nodes) else [max(plan.tasks)] * nodes
