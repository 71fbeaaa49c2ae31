"""Real tools, which take Tidelane's commands for Slurm's."""

import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from harness.live import until

pytestmark = pytest.mark.timeout(600)

WITHIN_S = 400
HYDRA = (
    "python $WORKFLOWS/with_hydra.py -m hydra/launcher=submitit_slurm hydra.launcher.account=cv"
    " hydra.launcher.partition=train hydra.launcher.gpus_per_node=1"
)
SNAKEMAKE = (
    "snakemake -s $WORKFLOWS/Snakefile --executor slurm --jobs 2 --scheduler greedy"
    " --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    " --default-resources runtime=10 mem_mb=500 slurm_partition=train slurm_account=cv --"
)


@contextmanager
def started(login, line):
    with subprocess.Popen(f"exec {line}", shell=True, env=login.env, cwd=login.folder) as tool:
        try:
            yield tool
        finally:
            tool.kill()


def is_left_empty(login):
    return until(lambda: not login.live.client.workloads(), within=120)


def states(login, name):
    jobs = login.live.client.workloads(finished=True)
    return sorted((job.queue, job.state) for job in jobs if job.name.startswith(name))


def test_submitit_gets_results_sees_true_states_requeues_and_cancels(login):
    [printed] = login.lines("python $WORKFLOWS/with_submitit.py", timeout=WITHIN_S)

    assert json.loads(printed) == {
        "results": [[2, 1], [4, 1]],
        "ended": ["COMPLETED", "COMPLETED", "FAILED"],
        "active": ["RUNNING", "RUNNING", "PENDING", "PENDING"],
        "cancelled": ["CANCELLED"] * 3,
        "runs": 2,
    }
    assert is_left_empty(login)


def test_dask_computes_and_leaves_no_worker_behind(login):
    [printed] = login.lines("python $WORKFLOWS/with_dask.py", timeout=WITHIN_S)

    assert json.loads(printed) == {"total": 55, "states": ["PENDING"] * 2 + ["RUNNING"] * 2}
    assert is_left_empty(login)
    assert states(login, "dask-worker").count(("lab", "cancelled")) >= 2


def test_hydra_finishes_a_sweep(login):
    login.run(f"{HYDRA} hydra.launcher.name=sweep +x=a,b", timeout=WITHIN_S)

    assert [(login.folder / f"hydra-{x}.txt").read_text() for x in "ab"] == ["0", "1"]
    assert is_left_empty(login)
    assert states(login, "sweep") == [("lab", "succeeded")] * 2


def test_hydra_notices_that_its_sweep_was_cancelled(login):
    with started(login, f"{HYDRA} hydra.launcher.name=long +x=c,d,e +sleep=600") as hydra:
        until((login.folder / "hydra-c.txt").exists, within=WITHIN_S)

        login.run("scancel --name=long --signal=KILL")

        assert hydra.wait(WITHIN_S) == 1
    assert is_left_empty(login)
    assert states(login, "long") == [("lab", "cancelled")] * 3


def test_snakemake_runs_one_rule_after_another(login):
    login.run(f"{SNAKEMAKE} second.txt", timeout=WITHIN_S)

    assert (login.folder / "second.txt").read_text() == "first\nsecond\n"
    assert is_left_empty(login)


def test_snakemake_cancels_its_jobs_when_it_is_interrupted(login):
    with started(login, f"{SNAKEMAKE} never.txt") as snakemake:
        until((login.folder / "started").exists, within=WITHIN_S)
        [job] = login.live.client.workloads()

        snakemake.send_signal(signal.SIGINT)

        snakemake.wait(WITHIN_S)
    assert is_left_empty(login)
    assert (job.queue, login.live.client.describe(job.id).state) == ("lab", "cancelled")
