"""Photograph the dashboard near the end of a demo: `PYTHONPATH=tests python docs/images/retake.py`.

It needs `testbeds/dashboard/install`, and looks best with the font Inter.
"""

import re
import subprocess
import sys
from pathlib import Path

from harness.browser import chromium

SECONDS = 60
TAKEN_AT_S = 54


def main() -> None:
    command = [sys.executable, "-u", "-m", "tidelane", "demo", f"--seconds={SECONDS}"]
    with (
        chromium() as browser,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo,
    ):
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        link = next(
            found for line in demo.stdout if (found := re.search(r"http\S+#token=\S+", line))
        )
        page.wait_for_timeout(TAKEN_AT_S * 1000)
        page.goto(link[0])
        page.locator(".chart").wait_for()
        page.screenshot(path=Path(__file__).with_name("front-page.png"))
        demo.communicate()


if __name__ == "__main__":
    main()
