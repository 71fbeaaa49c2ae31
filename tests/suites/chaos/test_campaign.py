from itertools import islice

import pytest

from harness.chaos.judge import Harm
from harness.chaos.plan import SERVERS, Kind, faults_of
from harness.chaos.sandbox import Run, play

FAULTS = 15
SEED = 7


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chaos")
    runs = {name: Run(str(folder / name), name, SEED, FAULTS, interval_s=0.5) for name in SERVERS}
    runs["planted"] = Run(str(folder / "planted"), "sqlite", SEED, faults=0, planted=True)
    return dict(zip(runs, play(list(runs.values())), strict=True))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("database", SERVERS)
def test_overlapping_faults_do_no_harm(reports, database):
    report = reports[database]
    assert report.findings == []
    assert sum(report.injected.values()) == FAULTS
    assert report.work["log lines"] >= report.work["jobs acknowledged"] > 0


@pytest.mark.timeout(600)
def test_the_judge_notices_each_kind_of_planted_harm(reports):
    noticed = {finding.harm for finding in reports["planted"].findings}
    assert noticed >= set(Harm) - {Harm.SERVICE_DOWN}


def test_a_seed_plans_the_same_faults_again_and_they_are_of_every_kind():
    first, again, other = (list(islice(faults_of(s, "postgresql", 1), 500)) for s in (1, 1, 2))
    assert first == again != other
    assert {fault.kind for fault in first} == set(Kind)
