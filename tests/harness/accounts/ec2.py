"""EC2 as moto behind the front that gives it EC2's habits."""

import atexit
import base64
import re
import secrets
import socket
import subprocess
import sys
from functools import cache

import boto3
from botocore.config import Config

from harness.accounts import Account, Held
from harness.ec2_front import Front, Reservation, refusal
from harness.live import until
from tidelane.host.listening import free_port

_REFUSALS = {
    "throttled": (503, "RequestLimitExceeded"),
    "error": (500, "InternalError"),
    "quota": (400, "VcpuLimitExceeded"),
    "shortage": (500, "InsufficientInstanceCapacity"),
}
_STEPS = {"DescribeInstances": "list", "RunInstances": "create", "TerminateInstances": "delete"}


@cache
def moto():
    """Its port, and a client that goes straight to it. It lasts as long as this process."""
    port, quiet = free_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    process = subprocess.Popen(command, **quiet)
    atexit.register(lambda: (process.kill(), process.wait()))
    until(lambda: _listens(port), 90)
    keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x"}
    url, patient = f"http://127.0.0.1:{port}", Config(read_timeout=300)
    ec2 = boto3.client("ec2", "us-east-1", endpoint_url=url, config=patient, **keys)
    # Moto loads its data at the first calls, which can outlast the provider's time-out.
    ec2.describe_instance_types(InstanceTypes=["g5.xlarge"])
    ec2.run_instances(ImageId="ami-12c6146b", MinCount=1, MaxCount=1)
    return port, ec2


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Ec2Account(Account, Front):
    fields = {
        "provider": "ec2",
        "region": "us-east-1",
        "instance_type": "g5.12xlarge",
        "image": "ami-12c6146b",
        "zones": ["us-east-1a", "us-east-1b"],
    }
    gpus, other_type, secret = ("A10G", 4), "g5.xlarge", "aws-s3cret"
    credential_variables = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    sleepers = ("botocore.endpoint",)

    def __init__(self, folder):
        Account.__init__(self, folder)
        Front.__init__(self, moto()[0])
        self._held = {}
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "AKIATESTING",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws-credentials"),
            "NO_PROXY": "127.0.0.1",
        }

    def answer(self, call, headers):
        step = _STEPS.get(call["Action"])
        # EC2 answers a repeated launch as it did the first, whatever has run short since.
        fault = step and self.fault(step)
        if fault and (
            call.get("ClientToken") not in self.tokens or fault in ("throttled", "error")
        ):
            return refusal(*_REFUSALS[fault])
        is_new = call.get("ClientToken") not in self.tokens
        status, body = super().answer(call, headers)
        if step == "delete" and status == 200:
            self._held.pop(call["InstanceId.1"], None)
        if step == "create" and status == 200:
            if is_new:
                self._held[re.search(r"<instanceId>(.*?)<", body.decode())[1]] = _held_of(call)
            if fault := self.fault("created"):
                return refusal(*_REFUSALS[fault])
        return status, body

    def held(self, pool):
        return [each for each in list(self._held.values()) if each.pool == pool]

    def take_away(self, node):
        moto()[1].terminate_instances(InstanceIds=[id_ := self._id_of(node)])
        del self._held[id_]

    def give_notice(self, node):
        self.under_notice.add(self._id_of(node))

    def reserve(self, count, window=None):
        id_, zone = f"cr-{secrets.token_hex(8)}", self.fields["zones"][1]
        self.reservations[id_] = Reservation(self.fields["instance_type"], zone, count, window)
        return id_

    def close(self):
        self.shutdown()
        self.server_close()

    def _id_of(self, node):
        return next(id_ for id_, each in self._held.items() if each.node == node)


def _held_of(call):
    keys = [name for name in call if re.fullmatch(r"TagSpecification\.1\.Tag\.\d+\.Key", name)]
    tags = {call[name]: call[name.replace("Key", "Value")] for name in keys}
    return Held(
        tags["tidelane:pool"],
        tags["tidelane:node"],
        call.get("Placement.AvailabilityZone", ""),
        call.get("InstanceMarketOptions.MarketType") == "spot",
        base64.b64decode(call["UserData"]).decode(),
        tags,
    )
