"""A real server against moto. An instance boots when a test runs its boot data."""

import base64
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import threading

import pytest
import trustme

from harness.live import until
from tidelane.client.transport import Transport
from tidelane.host.home import Access
from tidelane.model.fleet_views import PoolView
from tidelane.model.tickets import Ticket

pytestmark = pytest.mark.timeout(600)


class Burst:
    def __init__(self, live, ec2):
        self.live, self.ec2, self.name = live, ec2, f"p{secrets.token_hex(3)}"

    def spec(self, **fields):
        return {
            "type": "pool",
            "name": self.name,
            "provider": "ec2",
            "region": "us-east-1",
            "instance_type": "g5.xlarge",
            "image": "ami-12c6146b",
            "idle_timeout": "1s",
            "emulate_gpus": True,
        } | fields

    def instances(self, state="running"):
        filters = {"tag:tidelane:pool": self.name, "instance-state-name": state}
        found = self.ec2.describe_instances(
            Filters=[{"Name": name, "Values": [value]} for name, value in filters.items()]
        )
        return [i for reservation in found["Reservations"] for i in reservation["Instances"]]

    def launched(self, market="on-demand"):
        """Moto shows an instance before it has all its fields, so the server is asked first."""
        [machine] = until(
            lambda: [m for m in self.machines() if m.provider_id and m.kind.endswith(market)], 120
        )
        return next(i for i in self.instances() if i["InstanceId"] == machine.provider_id)

    def boot_data(self, instance):
        data = self.ec2.describe_instance_attribute(
            InstanceId=instance["InstanceId"], Attribute="userData"
        )
        return base64.b64decode(data["UserData"]["Value"]).decode()

    def boot(self, instance, name="instance"):
        """With nothing of the server's but the boot data."""
        (script := self.live.folder / f"{name}.sh").write_text(self.boot_data(instance))
        (program := self.live.folder / "tidelane").write_text(
            f'#!/bin/sh\nexec {sys.executable} -m tidelane "$@"\n'
        )
        program.chmod(0o755)
        env = {
            "PATH": f"{self.live.folder}:{os.defpath}",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "TIDELANE_HOME": str(self.live.folder / name),
            "TIDELANE_FOREGROUND": "1",
        }
        with (self.live.folder / f"{name}.log").open("w") as log:
            self.live.processes[name] = subprocess.Popen(
                ["sh", script], env=env, stdout=subprocess.PIPE, stderr=log
            )

    def pools(self):
        server = Transport(Access(**self.live.access), 30)
        return {view.name: view for view in server.call("GET", "/pools", list[PoolView])}

    def machines(self):
        return self.pools()[self.name].machines


def declined_at_a_terminal(live, *words):
    keys, terminal = os.openpty()
    with open(keys, "wb", buffering=0) as typing, open(terminal) as stdin:
        typing.write(b"n\n")
        command = [sys.executable, "-m", "tidelane", *words]
        done = subprocess.run(command, env=live.env, stdin=stdin, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


@pytest.fixture
def burst(front, live, ec2):
    return Burst(live, ec2)


def test_boot_data_starts_an_agent_that_joins_over_tls_and_runs_the_uploaded_job(burst, front):
    live, work = burst.live, burst.live.folder / "work"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := live.folder / "server.pem"
    )
    live.start("server", "server", "--port=0", f"--tls-cert={pem}", f"--tls-key={pem}")
    (work / "data").mkdir(parents=True)
    (work / ".gitignore").write_text("data/\n")
    (work / "main.sh").write_text('echo "$GREETING from GPU $CUDA_VISIBLE_DEVICES with" *')
    job = {"type": "job", "name": "hi", "gpu": "A10G", "setup": "export GREETING=hello"}
    specs = burst.spec(), job | {"run": "sh main.sh"}
    (work / ".hi.yaml").write_text("\n---\n".join(map(json.dumps, specs)))
    assert live.cli("apply", "-f", work / ".hi.yaml").returncode == 0
    work.rename(live.folder / "elsewhere")
    work.mkdir()  # The instance happens to have a folder with the same path.
    instance = burst.launched()
    front.failures["TerminateInstances"] = [(400, "OperationNotPermitted")] * 100

    burst.boot(instance)

    server = Transport(Access(**live.access), 60)
    until(lambda: server.call("GET", "/workloads/hi", dict)["state"] == "succeeded", 120)
    assert server.call("GET", "/workloads/hi/logs", bytes) == b"hello from GPU 0 with main.sh\n"
    until(lambda: any("OperationNotPermitted" in m.reason for m in burst.machines()), 90)
    assert burst.machines()[0].state == "terminating"
    burst.boot(instance, "copycat")
    assert live.processes["copycat"].wait(60) == 1
    assert "has been used" in live.output("copycat")
    live.kill("instance")
    front.failures.clear()
    until(lambda: not burst.machines(), 90)
    assert burst.instances("terminated")
    word = re.search(r"tlticket_\S+", burst.boot_data(instance))[0]
    ticket = Ticket.parse(word)
    assert "PRIVATE" not in ticket.certificates
    shown = live.output("server") + live.cli("get").stdout + repr(burst.pools())
    stored = b"".join(path.read_bytes() for path in live.home.glob("tidelane.db*"))
    for secret in (word, ticket.token, "aws-s3cret"):
        assert secret not in shown
        assert secret.encode() not in stored


def test_an_instance_created_as_the_server_dies_is_adopted_and_then_ended(burst, front, ec2):
    """Cases 18 and 19."""
    live, created, killed = burst.live, threading.Event(), threading.Event()
    tags = [
        {"Key": "tidelane:pool", "Value": burst.name},
        {"Key": "tidelane:cluster", "Value": "x"},
    ]
    [others] = ec2.run_instances(
        ImageId="ami-12c6146b",
        MinCount=1,
        MaxCount=1,
        TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
    )["Instances"]
    front.after_launch = lambda: created.set() or (killed.wait(60) and None)
    live.start("server", "server", "--port=0")
    live.client.apply([burst.spec(nodes="0..2")])
    live.submit("train", "true", gpu=1)

    assert created.wait(90)
    live.kill("server")
    killed.set()
    live.start("server")

    burst.launched()
    assert len(burst.instances()) == 2
    live.client.cancel("train")
    until(lambda: not burst.machines(), 90)
    assert [i["InstanceId"] for i in burst.instances()] == [others["InstanceId"]]


def test_a_spot_notice_lets_the_job_save_and_moves_it_to_on_demand(burst, front):
    live = burst.live
    live.start("server", "server", "--port=0")
    live.client.apply([burst.spec(spot="prefer", nodes="0..2")])
    saved = live.folder / "saved"  # Moto ends an instance before its last log lines can leave it.
    live.submit("train", f"trap 'touch {saved}; exit 143' TERM; echo up; sleep 600 & wait", gpu=1)
    spot = burst.launched("spot")
    burst.boot(spot)
    until(lambda: "up" in live.log("train"), 90)
    assert "ends running work: train" in declined_at_a_terminal(live, "delete", "pool", burst.name)

    front.under_notice.add(spot["InstanceId"])

    assert "InstanceLifecycle" not in burst.launched()
    assert spot["InstanceLifecycle"] == "spot"
    until(saved.exists)
    until(lambda: burst.instances("terminated"), 90)
    assert live.client.describe("train").state == "pending"


def test_each_broken_pool_has_one_reason_and_the_others_go_on(burst):
    live = burst.live
    (live.folder / "aws-config").write_text("[profile empty]\n")
    (live.folder / "password").write_text("bmc-s3cret\n")
    dark = {"type": "pool", "name": "dark", "provider": "hosts", "gpu": "A10G:1"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dark["bmc"] = {"h1": f"https://127.0.0.1:{closed.getsockname()[1]}"}
        live.start("server", "server", "--port=0")
        live.client.apply(
            [
                burst.spec(name="keyless", profile="empty"),
                burst.spec(name="typo", instance_type="huge.gpu"),
                dark | {"bmc_password_file": str(live.folder / "password")},
                burst.spec(price=9),
            ]
        )
        live.submit("train", "true", gpu=1)

        burst.launched()
        until(lambda: sum(view.state == "troubled" for view in burst.pools().values()) == 3, 90)
    reasons = {name: view.reason for name, view in burst.pools().items()}
    assert reasons["keyless"].startswith("the server has no AWS credentials.")
    assert reasons["typo"] == "us-east-1 has no instance type huge.gpu. Correct instance_type."
    assert (
        reasons["dark"] == f"cannot use the BMC of h1 at {dark['bmc']['h1']}: it cannot be reached"
    )
    assert "s3cret" not in live.cli("pools").stdout + live.cli("get").stdout + live.output("server")
    assert "Traceback" not in live.output("server")
