import pytest

from harness.sim import Run, job, nodes, service, settings
from tidelane.model.errors import Refused

REPAIR = {"type": "reservation", "name": "repair", "node_list": "a", "from": "2h", "lasts": "1h"}


def test_a_job_moves_at_its_last_checkpoint_and_loses_nothing(tmp_path):
    train = job("train", "4h", simulate={"start_on": "a", "checkpoint_every": "50m"})

    run = Run(tmp_path, nodes("a"), nodes("b"), train, REPAIR)

    assert run.times("train", "evicted") == [pytest.approx(60 + 100 * 60, abs=1)]
    assert run.result.lost_gpu_hours == pytest.approx(0, abs=0.001)


def test_no_demand_goes_unserved_while_replicas_move(tmp_path):
    chat = service(tmp_path, "chat", [(0, 12), (100_000, 12)], simulate={"start": "8m"})
    span = settings(until="27h", warm_up="30m")

    run = Run(tmp_path, nodes("a"), nodes("b"), nodes("c"), chat, span, REPAIR | {"from": "25h"})

    moved = [e for e in run.events if e["event"] == "started" and e["time_s"] > 3600]
    assert moved
    assert all("a" not in event["gpus"] for event in moved)
    assert run.result.unserved == 0


def test_a_run_without_an_end_waits_out_a_window_that_is_given_by_date(tmp_path):
    window = REPAIR | {"from": "2027-03-01T11:00", "lasts": "3d"}

    run = Run(tmp_path, nodes("a"), job("train", "3h"), window, settings(begins="2027-03-01 09:00"))

    assert run.times("train", "started") == [0, 74 * 3600]
    assert run.story("train")[-1] == "finished"


def test_a_window_that_names_no_node_of_the_scenario_is_refused(tmp_path):
    with pytest.raises(Refused, match="node_list: no node of the scenario"):
        Run(tmp_path, nodes("b"), job("train", "1h"), REPAIR)
