import numpy as np
import pytest

from harness.sim import Run, job, nodes, service, settings

HOUR, DAY = 3600, 86_400


def awake_at(run, time_s):
    last = {e["workload"]: e["event"] for e in run.events if e["time_s"] <= time_s}
    return sum(event == "ready" for event in last.values())


def test_replicas_are_ready_by_the_daily_peak_and_training_has_the_night(tmp_path):
    day = [(0, 1), (9 * HOUR - 1, 1), (9 * HOUR, 8), (17 * HOUR, 8), (17 * HOUR + 1, 1)]
    points = [(n * DAY + time_s, level) for n in range(3) for time_s, level in day]
    chat = service(tmp_path, "chat", points, replicas="1..8", simulate={"start": "5m"})
    jobs = [job(f"train-{n}", "9d") for n in range(7)]

    run = Run(tmp_path, nodes(), chat, *jobs, settings(until="2d12h", warm_up="1d"))

    assert [awake_at(run, n * DAY + 9 * HOUR - 1) for n in range(3)] == [1, 8, 8]
    assert [awake_at(run, n * DAY + 3 * HOUR) for n in range(3)] == [1, 1, 1]
    assert run.result.unserved < 1e-4
    assert run.result.goodput > 0.97


def test_a_step_in_load_gets_its_replicas_and_no_more(tmp_path):
    chat = service(tmp_path, "chat", [(0, 1), (HOUR, 1), (HOUR + 1, 4)])

    run = Run(tmp_path, nodes(), chat, settings(until="6h"))

    assert [event["event"] for event in run.events].count("started") == 4
    assert awake_at(run, 6 * HOUR) == 4


def test_a_scheduled_event_finds_its_replicas_ready(tmp_path):
    launch = {"at": "2024-01-01 02:00", "lasts": "1h", "replicas": 6}
    chat = service(tmp_path, "chat", [(0, 1)], schedule=[launch], simulate={"start": "5m"})

    run = Run(tmp_path, nodes(), chat, settings(until="4h"))

    assert [awake_at(run, hours * HOUR) for hours in (1.5, 2, 3.5)] == [1, 6, 1]


@pytest.fixture
def bursts(tmp_path):
    levels = np.random.default_rng(1).exponential(2, 240).clip(0, 14)
    points = zip(range(0, 4 * HOUR, 60), levels.round(2), strict=True)
    chat = service(tmp_path, "chat", points, offload="vllm", gpu_memory="40GiB")
    jobs = [job(f"train-{n}", "1d", offload="torch") for n in range(16)]
    return nodes(count=2), chat, *jobs, settings(until="4h", warm_up="2h")


def test_on_bursts_evicting_meets_the_same_target_only_by_idling(tmp_path, bursts):
    tidal, evict = (Run(tmp_path, *bursts, mode=mode).result for mode in ("tidal", "evict"))

    assert tidal.lost_gpu_hours == 0 < evict.lost_gpu_hours
    assert tidal.goodput > evict.goodput + 0.2
    assert max(tidal.unserved, evict.unserved) < 0.001


def test_the_sleeper_under_the_smallest_job_wakes_first(tmp_path):
    points = [(0, 16), (1200, 16), (1201, 0), (2 * HOUR, 0), (2 * HOUR + 1, 2)]
    chat = service(tmp_path, "chat", points, replicas="0..16", offload="vllm")
    later = {"offload": "torch", "simulate": {"submit": "1h"}}
    jobs = [job("large", "1d", 8, **later), *(job(f"small-{n}", "1d", **later) for n in range(8))]

    run = Run(tmp_path, nodes(count=2), chat, *jobs, settings(until="3h"))

    assert run.story("large") == ["submitted", "started"]
    assert run.result.events["offloaded"] == 2
    assert run.story("chat/0").count("started") == 1


def test_replicas_that_find_no_host_memory_to_sleep_in_are_not_started_over_and_over(tmp_path):
    chat = service(tmp_path, "chat", [(0, 8), (600, 8), (601, 1)], offload="vllm")

    run = Run(tmp_path, nodes(memory="100GiB"), chat, settings(until="3h"))

    assert [event["event"] for event in run.events].count("started") == 8


@pytest.mark.parametrize(("peak", "survived"), [(6, True), (12, False)])
def test_a_lost_sites_service_takes_the_other_sites_training_gpus(tmp_path, peak, survived):
    sites = [nodes(site, labels={"site": site}) for site in ("east", "west")]
    chat = service(tmp_path, "chat", [(0, 2), (HOUR, peak)], replicas="2..16")
    jobs = [job(f"train-{n}", "1d") for n in range(16)]
    loss = {"at": "peak", "site": "east", "lasts": "2h"}

    run = Run(tmp_path, *sites, chat, *jobs, settings(until="4h", faults=[loss]))

    [outage] = run.result.outages
    assert (outage.at_s, outage.survived) == (HOUR, survived)
    returned = [e for e in run.events if e["time_s"] >= 3 * HOUR and e["event"] == "ready"]
    assert "east" in returned[0]["gpus"]


def test_a_service_that_outgrows_the_site_that_is_left_does_not_survive(tmp_path):
    sites = [nodes(site, labels={"site": site}) for site in ("east", "west")]
    points = [(0, 2), (HOUR + 600, 2), (HOUR + 900, 12)]
    chat = service(tmp_path, "chat", points, replicas=16)
    loss = {"at": "1h", "site": "east"}

    run = Run(tmp_path, *sites, chat, settings(until="3h", faults=[loss]))

    [outage] = run.result.outages
    assert (outage.survived, outage.recovered_after_s) == (False, None)


@pytest.mark.parametrize(("until", "survived"), [("1h", None), ("2h", True)])
def test_a_loss_at_the_very_end_of_a_run_gets_no_verdict(tmp_path, until, survived):
    sites = [nodes(site, labels={"site": site}) for site in ("east", "west")]
    chat = service(tmp_path, "chat", [(0, 2), (HOUR, 8)], replicas="2..16")
    loss = {"at": "peak", "site": "east"}

    run = Run(tmp_path, *sites, chat, settings(until=until, faults=[loss]))

    [outage] = run.result.outages
    assert outage.survived is survived
