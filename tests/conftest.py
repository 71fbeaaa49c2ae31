import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness.live import Live  # noqa: E402

# Azure's chain of credentials would otherwise go on to the metadata address.
os.environ["AZURE_TOKEN_CREDENTIALS"] = "EnvironmentCredential"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def live(tmp_path):
    """A folder for a cluster of real processes, with nothing started yet."""
    with Live(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def reference():
    """The folder of public traces and sample files that docs/testing.md describes."""
    if not (folder := os.environ.get("TIDELANE_REFERENCE")):
        pytest.skip("TIDELANE_REFERENCE is not set")
    return Path(folder)
