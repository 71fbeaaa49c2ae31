from math import exp

import pytest

from harness.sim import Run, job, nodes, service, settings


def play(folder, gpus, *others, **facts):
    fields = {"gpu_memory": "40GiB", "replicas": f"1..{gpus}", "concurrency": 2}
    chat = service(folder, "chat", [(0, 1)], simulate=facts, **fields)
    return Run(folder, nodes(gpus=gpus), chat, *others, settings(until="2h", warm_up="1h"))


def test_a_job_loses_a_pause_and_the_quiet_around_each_spell_of_requests(tmp_path):
    train = job("train", "9d", gpu_memory="30GiB")

    smooth, random = (play(tmp_path, 1, train, request=each).result for each in (None, "100ms"))

    spells_per_idle_s, lost_s = 10, 0.024 + 0.020
    assert smooth.goodput == pytest.approx(1)
    assert random.goodput == pytest.approx(0.5 + 0.5 * exp(-spells_per_idle_s * lost_s))


def test_random_arrivals_need_more_replicas_than_their_mean_and_repeat(tmp_path):
    smooth, random, again = (play(tmp_path, 8, request=each) for each in (None, "1s", "1s"))

    assert smooth.result.allocation == pytest.approx(1 / 8)
    assert random.result.allocation > 2 / 8
    assert random.events == again.events
