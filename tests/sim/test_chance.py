from math import exp

import pytest

from harness.sim import Run, job, nodes, service, settings


def play(folder, gpus, *others, **facts):
    fields = {"gpu_memory": "40GiB", "replicas": f"1..{gpus}", "concurrency": 2}
    chat = service(folder, "chat", [(0, 1)], simulate=facts, **fields)
    return Run(folder, nodes(gpus=gpus), chat, *others, settings(until="2h", warm_up="1h"))


def test_a_job_runs_only_between_requests_and_loses_a_pause_around_each_spell(tmp_path):
    train = job("train", "9d", gpu_memory="30GiB")

    smooth, random = (play(tmp_path, 1, train, request=each).result for each in (None, "100ms"))

    no_request, spells_per_idle_s, lost_s = exp(-1), 10, 0.024 + 0.020
    assert smooth.goodput == pytest.approx(1)
    assert random.goodput == pytest.approx(0.5 + no_request * exp(-spells_per_idle_s * lost_s))


def test_random_arrivals_need_more_replicas_than_their_mean_and_repeat(tmp_path):
    smooth, random, again = (play(tmp_path, 8, request=each) for each in (None, "1s", "1s"))

    assert smooth.result.allocation == pytest.approx(1 / 8)
    assert random.result.allocation > 2 / 8
    assert random.events == again.events


def test_requests_wait_as_queueing_theory_says(tmp_path):
    one_slot = service(tmp_path, "chat", [(0, 0.5)], simulate={"request": "1s"}, replicas=1)

    run = Run(tmp_path, nodes(), one_slot, settings(until="12h", warm_up="1h"))

    # In an M/D/1 queue at half load, half wait, and 1% wait more than 3.34 requests' time.
    waits = run.result.request_waits["chat"]
    assert waits.requests == pytest.approx(11 * 3600 / 2, rel=0.03)
    assert (waits.waited, waits.p99_s) == pytest.approx((0.5, 3.34), rel=0.1)


@pytest.mark.parametrize(("mode", "longest_s"), [("tidal", 2), ("evict", 90)])
def test_a_request_to_a_service_at_zero_waits_for_a_wake_or_a_cold_start(tmp_path, mode, longest_s):
    facts = {"request": "1s", "start": "90s", "state": "37GiB"}
    fields = {"replicas": "0..1", "concurrency": 8, "offload": "vllm"}
    rare = service(tmp_path, "rare", [(0, 1 / 1800)], simulate=facts, **fields)

    run = Run(tmp_path, nodes(), rare, settings(until="1d", warm_up="6h"), mode=mode)

    assert run.result.request_waits["rare"].max_s == pytest.approx(longest_s, abs=0.2)


def test_requests_that_never_get_a_replica_time_out(tmp_path):
    fields = {"simulate": {"request": "1s", "start": "2h"}, "queue_timeout": "30s"}

    run = Run(
        tmp_path, nodes(), service(tmp_path, "chat", [(0, 1)], **fields), settings(until="1h")
    )

    waits = run.result.request_waits["chat"]
    assert (waits.waited, waits.max_s) == (1, 30)
    assert waits.timed_out > 0.98


def test_a_flood_of_short_requests_is_counted_without_being_played_one_by_one(tmp_path):
    facts = {"request": "1ms", "peak_replicas": 4}
    chat = service(tmp_path, "chat", [(0, 1)], simulate=facts, replicas=8, concurrency=64)

    run = Run(tmp_path, nodes(), chat, settings(until="1h", warm_up="10m"))

    waits = run.result.request_waits["chat"]
    assert (waits.requests, waits.waited) == pytest.approx((256_000 * 3000, 0), rel=0.01)
