"""Replicas that span nodes."""

import pytest

from harness.sim import Run, job, nodes, service, settings

HOUR = 3600


def giant(folder, points, **fields):
    return service(folder, "giant", points, gpu=8, nodes=2, **fields)


def test_supply_counts_whole_replicas_and_goodput_all_their_gpus(tmp_path):
    chat = giant(tmp_path, [(0, 2), (HOUR, 2)], replicas=1)

    run = Run(tmp_path, nodes(count=4), chat, settings(until="1h", warm_up="10m"))

    assert (run.result.unserved, run.result.serving) == (0.5, 0.5)
    assert run.result.timeline.ready[-1] == 16
    assert run.story("giant/0") == ["started", "ready"]


def test_a_replica_stops_serving_with_any_of_its_nodes_and_is_replaced(tmp_path):
    chat = giant(tmp_path, [(0, 1), (HOUR, 1)], replicas=1)
    first = Run(tmp_path, nodes(count=3), chat, settings(until="1h"))
    started = next(event for event in first.events if event["event"] == "started")
    assert len(started["gpus"]) == 2

    for lost in started["gpus"]:
        fault = settings(until="1h", warm_up="10m", faults=[{"at": "20m", "node": lost}])
        (outage,) = Run(tmp_path, nodes(count=3), chat, fault).result.outages

        assert 70 <= outage.recovered_after_s <= 72


def test_a_replica_sleeps_under_a_job_and_wakes_as_one(tmp_path):
    points = [(0, 1), (600, 1), (601, 0), (3 * HOUR, 0), (3 * HOUR + 1, 1), (4 * HOUR, 1)]
    chat = giant(tmp_path, points, replicas="0..1", offload="vllm")
    train = job("train", "9h", 8, {"submit": "30m"}, nodes=2, offload="torch")

    run = Run(tmp_path, nodes(count=2), chat, train, settings(until="4h"))

    assert run.story("giant/0") == ["started", "ready", "offloaded", "resumed", "ready"]
    assert run.times("giant/0", "ready")[1] == pytest.approx(3 * HOUR, abs=15)
    assert run.story("train") == ["submitted", "started", "offloaded"]
