import pytest

from harness.live import Live


@pytest.fixture(scope="session")
def box(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.up()
