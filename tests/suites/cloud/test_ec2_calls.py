"""The calls to EC2, where it differs from moto."""

import asyncio
import secrets

import boto3
import pytest

from harness.ec2_front import refusal
from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Machine
from tidelane.model.specs.parsing import parse_spec
from tidelane.pools.ec2 import open_pool
from tidelane.pools.ec2.client import Ec2Client
from tidelane.pools.provider import Declined, ProviderContext

pytestmark = pytest.mark.timeout(600)

SPEC = {"type": "pool", "name": "burst", "provider": "ec2", "region": "us-east-1"}
SPEC |= {"instance_type": "g5.xlarge", "image": "ami-12c6146b"}
OFFER = "g5.xlarge/on-demand"


@pytest.fixture
def account(front, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time", type("", (), {"sleep": lambda _: None}))

    def open_client(url="https://head:7420", **fields):
        client = Ec2Client(parse_spec(SPEC | fields), secrets.token_hex(4), url)
        client.list_instances()
        return client

    return open_client


def launches(*names):
    return dict.fromkeys(names, "ticket")


def test_gpu_facts_come_from_the_instance_type_and_spot_comes_first(account):
    offers = (
        account(instance_type=["p4d.24xlarge", "g5.xlarge"], spot="prefer").list_instances().offers
    )

    assert [offer.name.split("/")[1] for offer in offers] == ["spot"] * 2 + ["on-demand"] * 2
    devices = offers[0].hardware.devices
    assert (len(devices), devices[0].model, devices[0].memory_mib) == (8, "A100", 40960)


def test_every_page_is_read_through_throttling(account, front):
    aws = account()
    aws.launch(OFFER, launches(*"abcdefg"))
    front.page_size = 5
    front.failures["DescribeInstances"] = [(503, "RequestLimitExceeded")] * 2

    assert {instance.machine for instance in aws.list_instances().instances} == set("abcdefg")
    assert any("NextToken" in call for call in front.calls)


def test_a_gang_falls_back_to_the_next_zone_together(account, front):
    front.full = {("g5.xlarge", "us-east-1a")}

    account(zones=["us-east-1a", "us-east-1b"], disk="100GiB").launch(OFFER, launches("a", "b"))

    assert [call["Placement.AvailabilityZone"] for call in front.calls[-2:]] == ["us-east-1b"] * 2


def test_a_shortage_in_every_zone_is_declined(account, front):
    front.full = {("g5.xlarge", None)}

    with pytest.raises(Declined, match="no capacity"):
        account().launch(OFFER, launches("a"))


def test_a_launch_that_is_repeated_after_an_error_makes_one_instance(account, front, ec2):
    errors = [refusal(500, "InternalError")]
    front.after_launch = lambda: errors and errors.pop()

    account().launch(OFFER, launches(name := secrets.token_hex(4)))

    found = ec2.describe_instances(Filters=[{"Name": "tag:Name", "Values": [name]}])
    assert len(found["Reservations"]) == 1


def test_a_launch_that_may_have_worked_is_not_called_declined(account, front):
    front.after_launch = lambda: refusal(500, "InternalError")

    with pytest.raises(TidelaneError) as raised:
        account().launch(OFFER, launches("a"))

    assert not isinstance(raised.value, Declined)


def test_a_server_without_tls_gets_no_instance(account):
    inventory = account(url="http://head:7420").list_instances()

    assert not inventory.offers
    assert "only over TLS" in inventory.trouble


def test_an_instance_that_a_stale_read_misses_is_not_taken_for_gone(front, tmp_path):
    async def look():
        site = ProviderContext("c", "https://head:7420", tmp_path, str, lambda: None)
        provider = open_pool(parse_spec(SPEC), site)
        try:
            return await provider.list_instances([Machine("a", "burst", seen=True)])
        finally:
            await provider.close()

    front.stale = True

    assert [(instance.machine, instance.state) for instance in asyncio.run(look()).instances] == [
        ("a", "unknown")
    ]


def test_a_gang_that_a_zone_can_only_begin_moves_to_the_next(account, front):
    aws = account(zones=["us-east-1a", "us-east-1b"])
    front.after_launch = lambda: front.full.add(("g5.xlarge", "us-east-1a"))

    aws.launch(OFFER, launches("a", "b"))

    assert "TerminateInstances" in [call["Action"] for call in front.calls]
    assert [call["Placement.AvailabilityZone"] for call in front.calls[-2:]] == ["us-east-1b"] * 2
    found = aws.list_instances().instances
    assert sorted(each.machine for each in found if each.state != "gone") == ["a", "b"]


def test_the_root_volume_is_set_for_an_image_that_a_parameter_names(account, front, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSM", f"http://127.0.0.1:{front.moto_port}")
    ssm = boto3.client("ssm", "us-east-1")
    ssm.put_parameter(Name="/lab/image", Value=SPEC["image"], Type="String")
    disk = {"disk": "100GiB", "disk_type": "gp3", "disk_throughput": 1000, "disk_iops": 4000}

    account(image="resolve:ssm:/lab/image", **disk).launch(OFFER, launches("a"))

    call = front.calls[-1]
    volume = [call[f"BlockDeviceMapping.1.Ebs.{k}"] for k in ("VolumeType", "Throughput", "Iops")]
    assert (call["ImageId"], volume) == (SPEC["image"], ["gp3", "1000", "4000"])
    with pytest.raises(Declined, match="no parameter /lab/absent"):
        account(image="resolve:ssm:/lab/absent", **disk).launch(OFFER, launches("b"))
