"""These tests run on SQLite. The faults suite runs them again on PostgreSQL."""

import os

import pytest

from harness.postgres import fresh_database
from tidelane.store.database import open_database


@pytest.fixture
def url(tmp_path):
    """The URL of an empty database."""
    if server := os.environ.get("TIDELANE_TEST_POSTGRES"):
        return fresh_database(server)
    return f"sqlite:///{tmp_path}/tidelane.db"


@pytest.fixture
def database(url):
    opened = open_database(url)
    yield opened
    opened.dispose()
