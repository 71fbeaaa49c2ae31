import json
import re
import time

import psutil

from harness.live import is_stopped, until
from harness.slurm import PILOT_USER, add_pool, pool_view


def test_a_pilot_is_submitted_through_ssh_and_keeps_to_its_grant(slurm, site):
    slurm.run("sbatch", "-N4", "--gres=gpu:3", "--output=/dev/null", "--wrap=sleep 600")
    until(lambda: slurm.queue("%T") == ["RUNNING"])
    options = {"partition": "train", "account": "lab", "max_duration": "1h", "idle_timeout": "1s"}
    add_pool(site, ssh=slurm.login_node(), python=slurm.public_python(), **options)

    report = "echo $$ $(id -un) $CUDA_VISIBLE_DEVICES ${SLURM_JOB_ID-none}; exec sleep 600"
    site.submit("inside", report, gpu=2, workdir="/")
    pid, *facts = until(lambda: site.log("inside"), within=60).split()

    assert facts == [PILOT_USER, "3,4", "none"]
    [pilot] = slurm.queue("%A %P %a %l %b %C", f"--user={PILOT_USER}")
    assert pilot.replace("gres/", "gres:").split()[1:] == [
        "train",
        "lab",
        "1:00:00",
        "gres:gpu:h100:2",
        "8",
    ]
    [node] = site.client.nodes()
    assert (len(node.gpus), node.cpu) == (2, 8)
    assert (node.labels["leaf"], node.labels["spine"]) == (
        f"leaf-{node.labels['slurm-node']}",
        "spine-1",
    )
    theirs = [
        p
        for p in psutil.process_iter(["username", "cmdline", "environ"])
        if p.info["username"] == PILOT_USER
    ]
    shown = (
        slurm.run("scontrol", "show", "job").stdout + slurm.run("squeue", "--format=%all").stdout
    )
    shown += str([process.info for process in theirs])
    assert int(pid) in [process.pid for process in theirs]
    assert "tlticket_" not in shown
    assert site.access["token"] not in shown
    assert (
        "tlticket_" in slurm.run("scontrol", "write", "batch_script", pilot.split()[0], "-").stdout
    )

    site.client.cancel("inside")
    until(lambda: not slurm.queue("%A", f"--user={PILOT_USER}") and not site.client.nodes())


def test_a_service_pauses_a_job_inside_an_allocation_and_gives_the_gpu_back(slurm, site):
    site.start("gateway", "gateway", "--port=0")
    add_pool(site, gpu="H100:1", nodes=1)
    url = site.serve(gpu=1, gpu_memory="40GiB")
    pid = site.sleeper("train", gpu=1, gpu_memory="30GiB")

    status, answer = site.http(f"{url}/?look={pid}")

    assert (status, json.loads(answer)["states"]) == (200, ["T"])
    until(lambda: not is_stopped(pid))
    assert site.client.describe("train").gpus == site.client.describe("echo").gpus
    assert "slurmstepd" in [parent.name() for parent in psutil.Process(pid).parents()]
    assert slurm.queue("%T") == ["RUNNING"]


def test_slurms_own_suspend_keeps_the_gpus(slurm):
    whole_node = ("sbatch", "--parsable", "-w", "n1", "--gres=gpu:8", "--output=/dev/null")
    first = slurm.run(*whole_node, "--wrap=sleep 600").stdout.strip()
    until(lambda: slurm.queue("%T") == ["RUNNING"])

    slurm.run("scontrol", "suspend", first)
    second = slurm.run(*whole_node, "--wrap=true").stdout.strip()

    until(lambda: slurm.queue("%T %r", f"--job={second}") == ["PENDING Resources"])


def test_a_script_for_two_nodes_gets_one_pilot_of_two_and_survives_its_loss(slurm, site):
    add_pool(site)
    script = """#!/bin/sh
#SBATCH -J pair -N2 --gres=gpu:2 -o out
srun sh -c 'echo $TIDELANE_NODE; [ $SLURM_RESTART_COUNT ] || exec sleep 600'
"""
    assert site.cli("sbatch", input=script).returncode == 0
    until(lambda: len(site.log("pair").split()) == 2, within=60)
    assert slurm.queue("%D") == ["2"]

    slurm.run("scancel", *slurm.queue())

    assert site.client.wait("pair", timeout=90).state == "succeeded"
    assert len(set(re.findall(r"hpc-\S+", (site.folder / "out").read_text()))) == 4


def test_work_moves_on_before_a_pilots_time_is_up(slurm, site):
    add_pool(site, max_duration="24s", lead_time="3s", nodes="0..3")
    site.start("gateway", "gateway", "--port=0")
    url = site.serve(gpu=1)
    resumes = "[ -e saved ] && exit; trap 'touch saved; exit 1' TERM; sleep 600 & wait"
    site.submit("train", resumes, gpu=1, grace="2s")
    first = site.reaches("train", "running").gpus.keys()
    site.submit("too-long", "true", gpu=1, max_duration="1h")

    while site.client.describe("echo").gpus.keys() & first:
        assert site.http(url)[0] == 200
        time.sleep(0.1)

    assert site.http(url)[0] == 200
    train = site.client.wait("train", timeout=60)
    assert (train.state, train.restarts) == ("succeeded", 1)
    assert site.client.describe("too-long").state == "pending"


def test_what_slurm_refuses_is_the_pools_reason(slurm, site):
    add_pool(site, partition="nowhere", nodes=1)
    until(lambda: "Set partition to one of: infer, train" in pool_view(site)["reason"])

    add_pool(site, sbatch_options="--constraint=quantum", nodes=1)
    until(lambda: "Invalid feature specification" in pool_view(site)["reason"])

    add_pool(site, python="/no/python", nodes=1)
    until(lambda: ".log" in pool_view(site)["reason"])
    until(lambda: not slurm.queue())  # The pool may have asked again already.
