"""Debian's Chromium, driven through Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    # Chromium's sandbox cannot start as root, and is kept for everyone else.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), chromium_sandbox=os.getuid() != 0
        )
        try:
            yield browser
        finally:
            browser.close()
