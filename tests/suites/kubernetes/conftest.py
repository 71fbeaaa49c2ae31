import pytest

from harness.kubernetes import Kubernetes


@pytest.fixture(scope="session")
def kubernetes():
    """One API server for the whole suite. Tests keep apart by namespace and node name."""
    with Kubernetes(thrifty=True) as cluster:
        yield cluster
