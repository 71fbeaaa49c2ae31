import pytest

from harness.sim import Run, job, nodes, scenario, service, settings
from tidelane.model.errors import Refused


def test_a_cold_start_holds_gpus_and_does_no_work(tmp_path):
    run = Run(tmp_path, nodes(gpus=2), job("train", "9m"))

    assert run.story("train") == ["submitted", "started", "finished"]
    assert run.result.seconds == 600
    assert (run.result.allocation, run.result.goodput) == pytest.approx((0.5, 0.45))


def test_an_eviction_loses_the_work_since_the_last_checkpoint(tmp_path):
    low = job("low", "1h", simulate={"start": "0s"})
    high = job("high", "10m", priority=1, simulate={"submit": "40m", "start": "0s"})

    run = Run(tmp_path, nodes(gpus=1), low, high)

    assert run.result.lost_gpu_hours == pytest.approx(1 / 6)
    assert run.times("low", "finished") == pytest.approx([80 * 60], abs=1)
    assert run.result.goodput == pytest.approx(70 / 80, abs=1e-3)


def test_an_offload_loses_nothing_and_is_charged_both_ways(tmp_path):
    low = job("low", "1h", offload="torch", simulate={"start": "0s", "state": "45GiB"})
    high = job("high", "10m", priority=1, simulate={"submit": "40m", "start": "0s"})

    run = Run(tmp_path, nodes(gpus=1), low, high)

    assert run.story("low") == ["submitted", "started", "offloaded", "resumed", "finished"]
    assert run.times("low", "finished") == pytest.approx([4200 + 1.024 + 45 / 37])


def test_a_job_that_can_never_run_is_rejected_and_the_rest_go_on(tmp_path):
    run = Run(tmp_path, nodes(), job("huge", "1h", gpus=9), job("small", "1h"))

    assert run.story("huge") == ["submitted", "rejected"]
    assert run.story("small")[-1] == "finished"


def test_a_run_ends_although_a_job_waits_for_ever(tmp_path):
    run = Run(tmp_path, nodes(), job("stuck", "1h", selector={"site": "x"}), job("fine", "9m"))

    assert run.result.seconds == 600


def test_demand_above_the_ready_replicas_is_unserved(tmp_path):
    chat = service(tmp_path, "chat", [(0, 0), (1000, 4)], replicas=2, simulate={"start": "0s"})

    run = Run(tmp_path, nodes(gpus=4), chat)

    assert run.result.unserved == pytest.approx(0.25)
    assert run.result.goodput == pytest.approx(1500 / 4000)


def test_a_job_beside_a_replica_gets_the_time_that_requests_leave(tmp_path):
    quick = {"start": "0s"}
    chat = service(tmp_path, "chat", [(0, 0.25)], replicas=1, gpu_memory="40GiB", simulate=quick)

    run = Run(tmp_path, nodes(gpus=1), chat, job("t", "45m", gpu_memory="40GiB", simulate=quick))

    assert run.times("t", "finished") == pytest.approx([3600], abs=5)
    assert (run.result.goodput, run.result.allocation) == pytest.approx((1, 1), abs=2e-3)


def test_a_job_slows_as_soon_as_the_replica_beside_it_is_ready(tmp_path):
    chat = service(tmp_path, "chat", [(0, 1)], gpu_memory="40GiB", simulate={"start": "1s"})
    train = job("t", "1h", gpu_memory="40GiB", simulate={"start": "0s"})

    run = Run(tmp_path, nodes(gpus=1), chat, train, settings(until="10s"))

    assert (run.result.training, run.result.serving) == pytest.approx((0.1, 0.9))


def test_static_mode_reserves_the_peak(tmp_path):
    chat = service(tmp_path, "chat", [(0, 1), (3000, 1), (3600, 3)])

    run = Run(tmp_path, nodes(gpus=4), chat, settings(until="1h"), mode="static")

    assert run.result.allocation == pytest.approx(0.75)


def test_a_lost_nodes_job_moves_only_once_the_loss_is_confirmed(tmp_path):
    fault = {"at": "10m", "node": "a-0", "confirmed_after": "3m"}
    train = job("train", "20m", simulate={"start_on": "a-0"})

    run = Run(tmp_path, nodes(count=2), train, settings(faults=[fault]))

    assert run.times("train", "started") == [0, 780]
    assert run.result.lost_gpu_hours == pytest.approx(9 / 60)


def test_jobs_of_a_trace_above_one_node_become_gangs(tmp_path):
    (tmp_path / "jobs.csv").write_text(
        "timestamp,duration,num_gpus\n2017-10-09 07:01:00,60,1\n2017-10-09 07:00:00,600,16\n"
    )

    run = Run(tmp_path, nodes(count=2), settings(jobs="jobs.csv"))

    first, second = (event for event in run.events if event["event"] == "started")
    assert [len(gpus) for gpus in first["gpus"].values()] == [8, 8]
    assert (first["time_s"], second["time_s"]) == (0, 660)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "job", "name": "j"}, r"yaml:3: simulate: it is missing"),
        (settings(faults=[{"at": "1h", "site": "x"}]), r"yaml:3: faults: no node is at"),
        (settings(faults=[{"at": "1h"}]), "say what is lost"),
        (settings(until="1h", warm_up="2h"), "leaves no time"),
        (settings(jobs="none.csv"), "none.csv: cannot read it"),
        (
            {"type": "pool", "name": "slow", "provider": "ec2", "gpu": "H100:8", "lead_time": "1h"},
            "lead_time: it is above start_timeout",
        ),
    ],
)
def test_a_wrong_scenario_is_refused_with_its_place(tmp_path, spec, message):
    with pytest.raises(Refused, match=message):
        scenario(tmp_path, nodes(), spec)
