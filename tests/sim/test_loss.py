"""The account of the GPU time that is not goodput."""

import json

import msgspec
import pytest

from harness.sim import Run, job, nodes, scenario, service, settings

HOUR = 3600


def causes(run):
    loss = msgspec.structs.asdict(run.result.loss)
    assert run.result.goodput + sum(loss.values()) == pytest.approx(1, abs=1e-6)
    return {cause: share for cause, share in loss.items() if share > 1e-6}


def test_a_service_alone_leaves_rounding_headroom_and_gpus_with_no_work(tmp_path):
    chat = service(tmp_path, "chat", [(0, 1.25)], replicas=3)

    run = Run(tmp_path, nodes(), chat, settings(until="2h", warm_up="1h"))

    assert causes(run) == pytest.approx({"rounding": 0.75 / 8, "headroom": 1 / 8, "no_work": 5 / 8})


def test_gpus_that_no_waiting_job_fits_are_fragments(tmp_path):
    jobs = [job(f"train-{n}", "9d", gpus=6) for n in range(2)]

    run = Run(tmp_path, nodes(), *jobs, settings(until="1h"))

    assert causes(run) == pytest.approx({"fragments": 2 / 8, "cold_starts": 6 / 8 / 60})


def test_gpus_that_are_kept_from_a_job_that_fits_are_reserved(tmp_path):
    first, large = job("first", "9d", gpus=6), job("large", "1h", gpus=8)
    small = job("small", "1h", simulate={"submit": "30m"})

    run = Run(tmp_path, nodes(), first, large, small, settings(until="2h", warm_up="1h"))

    assert causes(run) == pytest.approx({"reservations": 2 / 8})


def test_an_eviction_costs_lost_work_and_an_offload_only_copies(tmp_path):
    urgent = job("urgent", "9d", priority=9, simulate={"submit": "21m", "start": "0s"})
    facts = {"start": "0s", "state": "45GiB"}
    scene = nodes(gpus=1), job("train", "9d", simulate=facts, offload="torch"), urgent

    tidal, evict = (Run(tmp_path, *scene, settings(until="1h"), mode=m) for m in ("tidal", "evict"))

    assert causes(tidal) == pytest.approx({"copies": 1.024 / HOUR}, rel=1e-3)
    assert causes(evict) == pytest.approx({"lost_work": 21 / 60, "copies": 0.15 / HOUR}, rel=1e-3)


def test_a_forgotten_notebook_has_no_work_to_run(tmp_path):
    notebook = job("notebook", "30m", gpus=8, simulate={"start": "0s", "then": "idle"})

    run = Run(tmp_path, nodes(), notebook, settings(until="1h"))

    assert causes(run) == pytest.approx({"no_work": 0.5})


def test_the_command_and_its_json_give_the_causes(live):
    scenario(live.folder, nodes(), job("train", "9d", gpus=2), settings(until="2h", warm_up="1h"))

    text, figures = (live.cli("simulate", "scenario.yaml", *f).stdout for f in ([], ["--json"]))

    assert json.loads(figures)["loss"]["no_work"] == 0.75
    assert "no work to run 75.0%" in " ".join(text.split())
