from contextlib import closing

import pytest

from harness.object_store import Minio, Wire


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with closing(Minio(tmp_path_factory.mktemp("minio"))) as server:
        yield server


@pytest.fixture
def wire(minio):
    with closing(Wire(minio.port)) as wire:
        yield wire


@pytest.fixture(autouse=True)
def _nothing_but_the_source_is_asked(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
