"""What the HTML report of a simulation says."""

import re

import pytest

from harness.sim import job, nodes, scenario, service, settings
from harness.visiting import MARKUP, row

expect = pytest.importorskip("playwright.sync_api").expect


def test_it_shows_jobs_that_never_started_a_lost_site_and_a_saving_below_one_gpu(page, live):
    scenario(
        live.folder,
        nodes("east", 4, labels={"site": MARKUP}),
        nodes("west", 4),
        service(live.folder, "chat", [(0, 1), (9000, 1), (10_800, 2)]),
        job("sweep", "10h", array=20),
        settings(until="3h", faults=[{"site": MARKUP, "at": "45m"}]),
    )
    live.cli("simulate", "scenario.yaml", "--html=report.html")

    page.goto((live.folder / "report.html").as_uri())

    expect(page.get_by_text("on 8 GPUs, of which 5 were up on average")).to_be_visible()
    expect(page.get_by_text(f"The services survive losing {MARKUP} at 45m")).to_have_count(3)
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"at least 0\.\d more GPUs"))
    expect(row(page, "20 jobs")).to_contain_text(re.compile(r"1\d never started"))
    expect(row(page, "20 jobs")).not_to_contain_text("3 hours")
