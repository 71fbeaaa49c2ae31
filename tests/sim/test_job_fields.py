"""The simulator plays each field that decides when and where a job starts, or refuses it."""

import pytest

from harness.sim import Run, job, nodes, scenario, settings
from tidelane.model.errors import Refused


def test_a_sweep_waits_for_its_begin_time_however_quiet_the_fleet_is(tmp_path):
    grid = job("grid", "1h", begin="3d", sweep={"LR": [1, 2]}, exclude_nodes="a")

    run = Run(tmp_path, nodes("a"), nodes("b"), grid)

    started = [(e["time_s"], [*e["gpus"]]) for e in run.events if e["event"] == "started"]
    assert started == [(3 * 86400, ["b"])] * 2


@pytest.mark.parametrize(
    "field", [{"hold": True}, {"cron": "@daily"}, {"exclusive": True}, {"begin": "2027-03-01"}]
)
def test_what_it_cannot_play_is_refused_by_name(tmp_path, field):
    with pytest.raises(Refused, match=rf"scenario.yaml:3: {min(field)}: "):
        scenario(tmp_path, nodes(), job("train", "1h", **field))


def test_a_trace_that_lies_mostly_after_the_end_says_so(tmp_path, caplog):
    """`sacct -S` also lists the jobs that were submitted earlier and were still running."""
    rows = ["2026-11-07 04:30,9999,1"] + ["2026-11-09 09:30,60,1"] * 3
    (tmp_path / "jobs.csv").write_text("\n".join(["submit,duration,gpus", *rows]))

    scenario(tmp_path, nodes(), settings(until="3d", jobs="jobs.csv"))
    assert not caplog.text
    scenario(tmp_path, nodes(), settings(until="1d", jobs="jobs.csv"))
    assert "jobs.csv: 3 of its 4 jobs come after `until`" in caplog.text
