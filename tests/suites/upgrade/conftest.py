import os
import subprocess
import sys
from pathlib import Path

import pytest

import tidelane

RELEASES = (Path(__file__).parents[3] / "testbeds/upgrade/releases.txt").read_text().split()


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    """The folder that, as PYTHONPATH, makes `python -m tidelane` a released Tidelane."""
    folder = Path(sys.prefix, "releases", request.param)
    if not (folder / "ready").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"The release {request.param} is not installed. Run testbeds/upgrade/install.")
    imported = subprocess.check_output(
        [sys.executable, "-c", "import tidelane; print(tidelane.__file__)"],
        env=os.environ | {"PYTHONPATH": str(folder)},
        text=True,
    )
    assert Path(imported.strip()).is_relative_to(folder)
    return folder


@pytest.fixture(scope="session")
def today():
    """The same for the code under test."""
    return Path(tidelane.__file__).parents[1]
