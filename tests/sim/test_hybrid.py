"""Simulated clouds and transfers, with bills that can be worked out by hand."""

from pathlib import Path

import pytest

from harness.sim import Run, job, nodes, settings
from tidelane.sim.runs import simulate
from tidelane.sim.scenario import read_scenario

NODE_HOUR = 8 * 5
OVERHEAD_H = (5 * 60 + 60 + 10 * 60 + 30) / 3600
"""The boot, the cold start, the idle timeout and the return."""


def cloud(name, price=5, **facts):
    spec = {"type": "pool", "name": name, "provider": "ec2", "gpu": "H100:8", "nodes": "0..4"}
    return spec | {"price": price, "labels": {"site": name}, "simulate": facts}


def dataset(name, site="far"):
    source = {"location": f"s3://bucket/{name}", "site": site, "price": 0.1, "speed": "1GiB"}
    return {"type": "dataset", "name": name, "size": "600GiB", "sources": [source]}


def test_rent_is_paid_only_beyond_what_is_prepaid(tmp_path):
    jobs = (job(name, "20m", 8) for name in "ab")
    run = Run(tmp_path, settings(until="2h"), cloud("east", prepaid=[{"nodes": 1}]), *jobs)

    hours = 1 / 3 + OVERHEAD_H
    assert run.result.extras["rent"] == pytest.approx(NODE_HOUR * hours, abs=0.01)
    assert run.result.extras["prepaid_gpu_hours"] == pytest.approx(8 * hours, abs=0.01)


def test_a_job_moves_into_a_block_and_out_of_it_before_it_ends(tmp_path):
    block = {"nodes": 1, "at": "2h", "lasts": "4h"}
    run = Run(
        tmp_path, cloud("east", prepaid=[block]), job("train", "8h", 8, checkpoints="s3://runs")
    )

    _, moved_in_s, moved_out_s = run.times("train", "started")
    assert 2 * 3600 < moved_in_s < 3 * 3600
    assert run.times("train", "evicted")[1] < 6 * 3600 < moved_out_s
    assert run.story("train")[-1] == "finished"


def test_in_a_shortage_the_dearer_cloud_is_used_without_delay(tmp_path):
    short = cloud("east", 4, shortages=[{"at": "0s", "lasts": "1h"}])
    run = Run(tmp_path, short, cloud("west"), job("train", "20m", 8))

    assert run.times("train", "started") == [pytest.approx(300)]
    assert run.result.extras["rent_by_pool"]["east"] == 0


@pytest.mark.parametrize(("cache", "fetches"), [("2TiB", 2), ("1TiB", 3)])
def test_a_fetch_takes_time_and_money_and_is_repeated_if_the_cache_is_small(
    tmp_path, cache, fetches
):
    jobs = (
        job(f"j{n}", "10m", 8, {"submit": f"{n}h"}, data=[name]) for n, name in enumerate("xyx")
    )
    run = Run(tmp_path, nodes(cache=cache), dataset("x"), dataset("y"), *jobs)

    assert run.times("j0", "started") == [600]
    assert run.times("j2", "started") == [7200 + 600 * (fetches - 2)]
    assert run.result.extras["transfer"] == 60 * fetches
    assert run.result.extras["transferred_gib"] == 600 * fetches


def test_the_example_finishes_all_its_jobs_and_keeps_the_large_data_set_at_home():
    result = simulate(read_scenario([Path(__file__).parents[2] / "examples/hybrid"]))

    assert result.events["finished"] == 7
    assert result.extras["transferred_gib"] < 2048
    assert all(result.extras["rent_by_pool"].values())
