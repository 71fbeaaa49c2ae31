"""Replicas of different services on one card."""

from math import exp

import pytest

from harness.sim import Run, job, nodes, service, settings


def play(folder, gpus, demands, *others, simulate=None, **fields):
    fields = {"gpu_memory": "20GiB", "replicas": 1, "simulate": simulate, **fields}
    models = [service(folder, name, [(0, load)], **fields) for name, load in demands.items()]
    scene = nodes(gpus=gpus), *models, *others, settings(until="2h", warm_up="1h")
    return Run(folder, *scene).result


def test_loads_that_fit_add_up_on_one_card(tmp_path):
    result = play(tmp_path, 1, {"a": 0.25, "b": 0.5})

    assert (result.goodput, result.unserved) == pytest.approx((0.75, 0))
    assert (result.loss.rounding, result.loss.headroom) == pytest.approx((0.25, 0))


def test_a_card_serves_no_more_than_all_its_time_and_the_heavier_load_pays(tmp_path):
    result = play(tmp_path, 1, {"light": 0.25, "heavy": 0.9})

    assert result.goodput == pytest.approx(1)
    assert result.unserved_by_service == pytest.approx({"light": 0, "heavy": 0.15 / 0.9})


def test_requests_wait_longer_on_a_card_that_is_overloaded(tmp_path):
    fields = {"simulate": {"request": "1s"}, "concurrency": 8}

    alone = play(tmp_path, 1, {"a": 0.7 * 8}, **fields).request_waits["a"]
    crowded = play(tmp_path, 1, {"a": 0.7 * 8, "b": 0.5 * 8}, **fields).request_waits["a"]

    assert alone.p99_s < 2 < 20 < crowded.p99_s


def test_a_job_beside_two_replicas_runs_only_while_neither_has_a_request(tmp_path):
    train, demands = job("train", "9d", gpu_memory="30GiB"), {"a": 0.25, "b": 0.5}

    smooth = play(tmp_path, 1, demands, train)
    random = play(tmp_path, 1, demands, train, simulate={"request": "10s"})

    assert smooth.training == pytest.approx(0.25)
    assert random.training == pytest.approx(exp(-0.75), rel=0.01)


@pytest.mark.parametrize(("mode", "cards"), [("tidal", 1), ("evict", 1), ("static", 3)])
def test_evicting_shares_cards_too_and_reserving_does_not(tmp_path, mode, cards):
    models = [service(tmp_path, name, [(0, 0.1)], gpu_memory="20GiB") for name in "abc"]
    jobs = [job(f"train-{n}", "9d") for n in range(4)]

    run = Run(
        tmp_path, nodes(gpus=4), *models, *jobs, settings(until="2h", warm_up="1h"), mode=mode
    )

    assert run.result.training == pytest.approx((4 - cards) / 4)
