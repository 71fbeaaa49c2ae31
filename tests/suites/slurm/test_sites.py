"""Pilots on a cluster that is set up as sites do it, on two releases of Slurm."""

import os

import pytest

from harness.live import until
from harness.slurm import TUNED, Slurm, add_pool, missing

RESERVED = "Sockets=2 CoresPerSocket=16 CoreSpecCount=4 MemSpecLimit=14000"


@pytest.fixture(scope="module", params=["22.05", "24.11"])
def _cluster(request):
    """Nodes that keep cores and memory for the system, and track processes by cgroup."""
    if reason := missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    settings = (
        *TUNED,
        "KillWait=30",
        "SchedulerParameters=batch_sched_delay=0,bf_interval=1",
        "SelectTypeParameters=CR_Core_Memory",
    )
    with Slurm(1, settings, later=request.param == "24.11", node=RESERVED, cgroups=True) as slurm:
        assert request.param in slurm.run("sinfo", "--version").stdout
        yield slurm


def test_a_pilot_for_a_whole_node_leaves_what_the_node_reserves(slurm, site):
    add_pool(site, gpu="H100:8", nodes=1)

    [node] = until(site.client.nodes, within=60)

    assert slurm.queue("%C %m") == ["28 45000M"]
    assert (node.cpu, node.labels["leaf"]) == (28, "leaf-n1")


def test_a_job_saves_in_a_cancelled_pilot_whose_cgroup_slurm_then_kills(slurm, site):
    add_pool(site)
    save = "sleep 2; touch saved; echo saved; exit 1"
    resumes = f"[ -e saved ] && exit; trap '{save}' TERM; cat /proc/self/cgroup; sleep 600 & wait"
    site.submit("train", resumes, gpu=1)
    until(lambda: "freezer:/slurm" in site.log("train"), within=60)

    slurm.run("scancel", *slurm.queue())

    train = site.client.wait("train", timeout=120)
    assert (train.state, train.restarts) == ("succeeded", 1)
    assert "saved" in site.log("train")


def test_before_maintenance_short_work_runs_and_long_work_waits_for_a_full_pilot(slurm, site):
    window = ("StartTime=now+1hour", "Duration=60", "Flags=MAINT", "Nodes=ALL", "Users=root")
    slurm.run("scontrol", "create", "reservation", "ReservationName=repairs", *window)
    try:
        add_pool(site, max_duration="12h")
        site.submit("long", "true", gpu=2, max_duration="4h")
        until(lambda: slurm.queue("%T %l") == ["PENDING 12:00:00"])

        site.submit("short", "true", gpu=2, max_duration="5m")

        assert site.client.wait("short", timeout=60).state == "succeeded"
        assert site.client.describe("long").state == "pending"
    finally:
        slurm.run("scontrol", "delete", "ReservationName=repairs")
