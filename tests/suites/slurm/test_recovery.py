"""Whatever happens to a pilot, the job runs to its end once, and the queue ends up empty."""

import signal

import psutil

from harness.live import is_gone, until
from harness.slurm import add_pool, pool_view

# When Slurm kills the child first, the shell exits with 0 as if it were done.
RESUMABLE = """
[ $TIDELANE_RESTART_COUNT = 0 ] || exit 0
echo $$; sleep 600 & wait
"""


def started(site, name):
    """Its process, and the labels of its node."""
    pid = int(until(lambda: site.log(name), within=60))
    [node] = site.client.describe(name).gpus
    return pid, next(n.labels for n in site.client.nodes() if n.name == node)


def ends_well(slurm, site, *names, restarts=range(1)):
    for name in names:
        job = site.client.wait(name, timeout=120)
        assert (job.state, job.restarts in restarts) == ("succeeded", True), job.reason
    until(lambda: not slurm.queue("%A", "--name=tidelane-hpc"))
    until(lambda: not pool_view(site)["machines"])


def test_pilots_that_are_cancelled_preempted_and_timed_out(slurm, site):
    add_pool(site, gpu="H100:8", nodes="0..3", max_duration="1h", idle_timeout="1s")
    names = ("cancelled", "preempted", "timed-out")
    for name in names:
        site.submit(name, RESUMABLE, gpu=8)
    pids, (cancelled, preempted, timed_out) = zip(*(started(site, n) for n in names), strict=True)

    slurm.run("scontrol", "update", f"job={timed_out['slurm-job']}", "EndTime=now+1")
    slurm.run("scancel", cancelled["slurm-job"])
    slurm.run("srun", "-p", "infer", "-w", preempted["slurm-node"], "--gres=gpu:8", "true")

    ends_well(slurm, site, *names, restarts=range(1, 4))  # One may land on another dying pilot.
    assert all(map(is_gone, pids))
    jobs = ",".join(labels["slurm-job"] for labels in (cancelled, preempted, timed_out))
    ended = slurm.queue("%T", "--states=all", f"--jobs={jobs}")
    assert sorted(ended) == ["CANCELLED", "PREEMPTED", "TIMEOUT"]


def test_a_job_that_ends_between_slurms_signals_is_not_taken_for_done(slurm, site):
    add_pool(site, idle_timeout="1s")
    site.submit("job", RESUMABLE, gpu=1)
    pid, labels = started(site, "job")
    shell = psutil.Process(pid)
    agent = next(p for p in shell.parents() if p.cmdline()[-1].endswith(".pilot"))

    agent.send_signal(signal.SIGCONT)
    until(shell.children)[0].terminate()
    until(lambda: is_gone(pid))
    slurm.run("scancel", labels["slurm-job"])

    ends_well(slurm, site, "job", restarts=[1])


def test_a_pilot_that_never_starts_is_withdrawn(slurm, site):
    add_pool(site, sbatch_options="--hold", start_timeout="3s")
    site.submit("waiting", "true", gpu=1)
    until(lambda: any("JobHeld" in machine["reason"] for machine in pool_view(site)["machines"]))

    until(lambda: not slurm.queue())

    assert site.client.describe("waiting").state == "pending"
    add_pool(site, idle_timeout="1s")
    ends_well(slurm, site, "waiting")


def test_work_outlasts_the_controller_a_killed_server_and_a_killed_agent(slurm, site):
    add_pool(site, idle_timeout="1s")
    site.submit("first", "echo $$; until [ -e go ]; do sleep 0.1; done", gpu=2)
    pid, _ = started(site, "first")

    slurm.stop_controller()
    site.submit("second", "true", gpu=2)
    until(lambda: "Unable to contact" in pool_view(site)["reason"], within=60)
    port = site.access["url"].rpartition(":")[2]
    site.kill("server")
    pilot = next(p for p in psutil.Process(pid).parents() if p.cmdline()[-1].endswith(".pilot"))
    pilot.kill()
    slurm.start_controller()
    site.start("server", "server", f"--port={port}")
    (site.folder / "go").touch()

    ends_well(slurm, site, "first", "second")


def test_an_sbatch_that_hangs_after_succeeding_while_the_server_is_killed(slurm, live, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "sbatch").write_text(
        f'#!/bin/sh\n{slurm.program("sbatch")} "$@" >>{tools}/submitted\n'
        f"echo $$ >{tools}/pid\nexec sleep 120"
    )
    (tools / "sbatch").chmod(0o755)
    live.env |= slurm.env
    live.env["PATH"] = f"{tools}:{live.env['PATH']}"
    live.start("server", "server", "--port=0")
    add_pool(live, idle_timeout="1s")
    live.submit("job", "until [ -e go ]; do sleep 0.1; done", gpu=1)
    hung = psutil.Process(
        int(until(lambda: (tools / "pid").exists() and (tools / "pid").read_text()))
    )

    port = live.access["url"].rpartition(":")[2]
    live.kill("server")
    hung.kill()
    live.start("server", "server", f"--port={port}")
    (live.folder / "go").touch()

    ends_well(slurm, live, "job")
    assert len((tools / "submitted").read_text().split()) == 1
