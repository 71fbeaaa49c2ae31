import pytest

from harness.live import Live, until


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.up()


@pytest.fixture
def box(_shared):
    """A running cluster with one node of two emulated H100s, emptied after each test."""
    yield _shared
    for workload in _shared.client.workloads():
        _shared.client.cancel(workload.id)
    until(lambda: not _shared.client.workloads())
