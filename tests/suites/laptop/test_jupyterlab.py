"""JupyterLab as a job, in Chromium, by the spec that the manual gives."""

import re
import sys
from pathlib import Path

from playwright.sync_api import expect

from harness.browser import chromium
from harness.live import until
from harness.teams import User
from tidelane.host.listening import free_port

ROOT = Path(__file__).parents[3]
PACKAGES = ROOT / ".testbeds/laptop"
OFFLINE = (
    "--allow-root --ServerApp.open_browser=False --LabApp.news_url=None "
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate "
    "--LabApp.extension_manager=readonly"
)


def test_a_cell_runs_in_the_job_and_only_its_owner_gets_in(box, tmp_path):
    manual = (ROOT / "docs/interactive.md").read_text()
    line = re.search(r"^run: >-\n((?:  .*\n)+)", manual, re.M)[1].split()
    env = {"HOME": str(tmp_path), "PYTHONPATH": str(PACKAGES), "JUPYTER_TOKEN": "secret"}
    env |= {
        "JUPYTER_PATH": f"{PACKAGES}/share/jupyter",
        "JUPYTERLAB_DIR": f"{PACKAGES}/share/jupyter/lab",
    }
    run = " ".join([sys.executable, "-m jupyterlab", *line[2:], OFFLINE])
    job = box.submit("lab", run, port=free_port(), gpu=1, env=env, workdir=str(tmp_path))
    url = until(lambda: box.client.describe("lab").url)
    until(lambda: box.http(f"{url}/-/api")[0] == 200, within=120)

    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        page.goto(box.cli("link", "lab").stdout.strip())
        page.fill("#password_input", "secret")
        page.click("#login_submit")
        page.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-Cell .cm-content").fill("%env TIDELANE_JOB")
        page.keyboard.press("Shift+Enter")

        expect(page.locator(".jp-OutputArea-output")).to_have_text(f"'{job.id}'", timeout=120_000)
        assert browser.new_page().goto(f"{url}/-/lab").status == 401
    bob = User(box, "bob")
    until(lambda: box.http(f"{url}/-/lab", token=bob.token)[0] == 403)
