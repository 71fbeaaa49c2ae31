import pytest

from harness.postgres import Postgres, programs


@pytest.fixture(scope="session")
def postgres():
    if not programs():
        pytest.fail('PostgreSQL is not installed. Run "make test-faults".')
    with Postgres() as server:
        yield server
