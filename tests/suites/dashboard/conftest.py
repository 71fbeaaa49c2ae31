import os
import shutil
from importlib.util import find_spec

import pytest

from harness.live import Live, until


@pytest.fixture(scope="session", autouse=True)
def _installed():
    programs = all(map(shutil.which, ("chromium", "prometheus", "promtool")))
    if not (programs and find_spec("playwright")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run testbeds/dashboard/install")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("cluster")) as live:
        yield live.up()


@pytest.fixture
def box(cluster):
    """One node of two emulated H100s, emptied after each test."""
    yield cluster
    for workload in cluster.client.workloads():
        cluster.client.cancel(workload.id)
    until(lambda: not cluster.client.workloads())


@pytest.fixture(scope="session")
def browser(_installed):
    from playwright.sync_api import expect

    from harness.browser import chromium

    expect.set_options(timeout=30_000)
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A tab that fails the test if its console has an error that the test has not taken out."""
    with browser.new_context() as context:
        tab = context.new_page()
        tab.errors = []
        tab.on("console", lambda line: line.type == "error" and tab.errors.append(line.text))
        tab.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.on("dialog", lambda dialog: dialog.accept())
        yield tab
        assert tab.errors == []
