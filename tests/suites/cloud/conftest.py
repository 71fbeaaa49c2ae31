import os
import socket
import subprocess
import sys
from pathlib import Path

import boto3
import pytest
from botocore.config import Config

from harness.ec2_front import Front
from harness.live import until
from tidelane.host.listening import free_port


@pytest.fixture(scope="session")
def emulate():
    """Starts `python -m ...` for the rest of the session, and waits for its TCP port."""
    started = []

    def start(*arguments, port=None):
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        )
        until(lambda: port is None or _listens(port), 90)

    yield start
    for process in started:
        process.kill()
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def _moto(emulate):
    emulate("moto.server", "-H", "127.0.0.1", "-p", port := free_port(), port=port)
    keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x"}
    url, patient = f"http://127.0.0.1:{port}", Config(read_timeout=300)
    ec2 = boto3.client("ec2", "us-east-1", endpoint_url=url, config=patient, **keys)
    # Moto loads its data at the first calls, which can outlast the provider's time-out.
    ec2.describe_instance_types(InstanceTypes=["g5.xlarge"])
    ec2.run_instances(ImageId="ami-12c6146b", MinCount=1, MaxCount=1)
    return port, ec2


@pytest.fixture
def ec2(_moto):
    """A client that goes straight to moto."""
    return _moto[1]


@pytest.fixture
def front(_moto, monkeypatch, tmp_path):
    """EC2 as Tidelane reaches it. Name it before `live`, which copies the environment."""
    front = Front(_moto[0])
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": front.url,
        "AWS_ACCESS_KEY_ID": "AKIATESTING",
        "AWS_SECRET_ACCESS_KEY": "aws-s3cret",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws-credentials"),
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield front
    front.shutdown()
    front.server_close()
