"""What slows an offload down: steps, other copies, and jobs that cannot do it."""

import pytest

from harness.sim import Run, job, nodes, settings

URGENT_AT_S = 603


def displace(folder, gpus, costs=None, **facts):
    facts = {"start": "0s", "state": "45GiB", **facts}
    jobs = [job(f"train-{n}", "9d", offload="torch", simulate=facts) for n in range(gpus)]
    urgent = job("urgent", "1m", gpus, priority=9, simulate={"submit": f"{URGENT_AT_S}s"})
    return Run(folder, nodes(gpus=gpus), *jobs, urgent, settings(until="1h", costs=costs or {}))


def test_an_offload_waits_for_the_end_of_the_step_which_is_not_lost(tmp_path):
    at_once, stepped = displace(tmp_path, 1), displace(tmp_path, 1, step="10s")

    assert at_once.times("train-0", "offloaded") == [pytest.approx(URGENT_AT_S + 1.024)]
    assert stepped.times("train-0", "offloaded") == [pytest.approx(611.024)]
    assert stepped.result.goodput == pytest.approx(at_once.result.goodput)


@pytest.mark.parametrize(("gpus", "copy_s"), [(2, 1), (8, 4)])
def test_copies_on_one_node_share_its_bandwidth(tmp_path, gpus, copy_s):
    run = displace(tmp_path, gpus, costs={"host_rate": "90GiB"})

    assert run.times("urgent", "started") == [pytest.approx(URGENT_AT_S + 0.024 + copy_s)]


def test_half_of_the_jobs_of_each_size_can_be_marked_as_unable_to_offload(tmp_path):
    (tmp_path / "jobs.csv").write_text("submit,duration,gpus\n" + "0,9999,1\n0,9999,3\n" * 2)
    trace = {"jobs": "jobs.csv", "job_defaults": {"offload": "torch"}}
    urgent = job("urgent", "1m", 8, priority=9, simulate={"submit": "10m"})

    run = Run(tmp_path, nodes(), urgent, settings(until="1h", jobs_without_offload="50%", **trace))

    assert (run.result.events["offloaded"], run.result.events["evicted"]) == (2, 2)
    assert run.result.lost_gpu_hours == pytest.approx(4 * 9 / 60)
