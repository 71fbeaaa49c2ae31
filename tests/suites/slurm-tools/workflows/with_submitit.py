"""Prints what submitit sees of its jobs, one JSON object in all."""

import json
import os
import time
from pathlib import Path

import submitit


def double(number):
    return number * 2, len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def fail():
    raise ValueError("on purpose")


class Resumable(submitit.helpers.Checkpointable):
    """Waits until it has been checkpointed and requeued."""

    runs = 0

    def __call__(self, mark):
        self.runs += 1
        Path(mark).touch()
        time.sleep(600 if self.runs == 1 else 0)
        return self.runs


def until(condition):
    while not condition():
        time.sleep(0.1)


def settled_state(job, *passing):
    until(lambda: job.get_info(mode="force")["State"] not in passing)
    return job.state.split()[0]


executor = submitit.AutoExecutor(folder="submitit-logs", cluster="slurm")
executor.update_parameters(
    timeout_min=60, gpus_per_node=1, slurm_partition="train", slurm_account="cv"
)
seen = {}

array, failing = executor.map_array(double, [1, 2]), executor.submit(fail)
seen["results"] = [job.result() for job in array]
seen["ended"] = [settled_state(job, "PENDING", "RUNNING") for job in (*array, failing)]

resumed, cancelled = (executor.submit(Resumable(), mark) for mark in ("one", "two"))
until(lambda: Path("one").exists() and Path("two").exists())
waiting = executor.map_array(double, [3, 4])
seen["active"] = [settled_state(job) for job in (resumed, cancelled, *waiting)]

for job in waiting:
    job.cancel()
resumed._interrupt(timeout=True)
cancelled.cancel()
seen["cancelled"] = [settled_state(job, "PENDING", "RUNNING") for job in (cancelled, *waiting)]
seen["runs"] = resumed.result()
print(json.dumps(seen))
