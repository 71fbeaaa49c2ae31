"""Runs the scripts in `suites/stacks/trainers` on two nodes, and evicts them at chosen steps."""

import re
import subprocess
from pathlib import Path

from harness.live import Live, until

SCRIPTS = Path(__file__).parents[1] / "suites" / "stacks" / "trainers"
PATIENCE_S = 300


class Evictions(Live):
    def open(self, env):
        self.job_env = env | {"SCRIPTS": str(SCRIPTS)}
        self.checkpoints = self.folder / "checkpoints"
        self.env["TIDELANE_CHECKPOINT_ROOT"] = str(self.checkpoints)
        self.up("H100:2", gateway=False)
        self.start("b", "agent", "--name=b", "--emulate-gpus=H100:2")
        return self

    def train(self, workdir, run, evict_at=(), env=None, evict=None, **fields):
        """Returns the job's log when it has succeeded. `evict` is another way to stop it."""
        env = self.job_env | {"WAIT_AT": ",".join(map(str, evict_at))} | (env or {})
        # So long that a job which stays for all of its grace fails the test.
        fields = {"gpu": 1, "grace": "20m", "preemption": "evict", "env": env, **fields}
        job = self.submit("train", run, workdir=str(workdir), **fields).id
        try:
            for step in evict_at:
                self._await_step(job, workdir, step, ranks=fields.get("nodes", 1) * fields["gpu"])
                (evict or self._take_all_gpus)()
            until(lambda: self._has_ended(job), PATIENCE_S)
            assert self.client.describe(job).state == "succeeded", self.log(job)
            return self.log(job)
        finally:
            for workload in self.client.workloads():
                self.client.cancel(workload.id)

    def undisturbed(self, workdir, run):
        """The same outside Tidelane."""
        workdir.mkdir()
        env = self.env | self.job_env
        return subprocess.check_output(run, shell=True, cwd=workdir, env=env, text=True)

    def _take_all_gpus(self):
        urgent = self.submit("urgent", ["true"], gpu=2, nodes=2, priority=9)
        self.reaches(urgent.id, "succeeded", PATIENCE_S)

    def _await_step(self, job, workdir, step, ranks):
        def all_wait():
            assert not self._has_ended(job), self.log(job)
            return len(list(workdir.glob(f"waiting-{step}-*"))) == ranks

        until(all_wait, PATIENCE_S)

    def _has_ended(self, job):
        return all(workload.id != job for workload in self.client.workloads())


def steps(log, rank=0):
    return [int(step) for step in re.findall(rf"\b{rank}: step (\d+)$", log, re.MULTILINE)]


def weights(log):
    return re.findall(r"\d: weights (\w+)$", log, re.MULTILINE)
