"""The calls to EC2, beyond what `test_contract` asks of every cloud."""

import asyncio
import secrets
from datetime import UTC, datetime, timedelta

import boto3
import pytest

from tidelane.model.fleet import Machine
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import MINUTE, SECOND
from tidelane.pools.ec2 import open_pool
from tidelane.pools.ec2.client import Ec2Client
from tidelane.pools.ec2.inventory import reservation_of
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


@pytest.fixture
def subnets(ec2):
    found = {
        each["AvailabilityZone"]: each["SubnetId"] for each in ec2.describe_subnets()["Subnets"]
    }
    return [found["us-east-1a"], found["us-east-1b"]]


def test_a_training_node_gets_every_efa_and_the_subnet_of_its_block(account, front, subnets):
    front.fields = front.fields | {"instance_type": "p5.48xlarge"}
    now = datetime.now(UTC).replace(microsecond=0)
    block = front.reserve(2, (now - timedelta(hours=1), end := now + timedelta(days=1)))
    fields = {"efa": True, "placement_group": "tight", "subnets": subnets, "reservations": block}
    aws = account(instance_type=["p5.48xlarge", "g5.xlarge"], **fields)
    inventory = aws.list_instances()

    aws.launch(inventory.offers[0].name, launches("a"))

    call = front.calls[-1]
    nics = [
        [
            call[f"NetworkInterface.{n}.{key}"]
            for key in ("NetworkCardIndex", "InterfaceType", "SubnetId")
        ]
        for n in range(1, 33)
    ]
    assert nics == [[str(n), "efa-only" if n else "efa", subnets[1]] for n in range(32)]
    assert "SubnetId" not in call
    assert "--label=zone=us-east-1b" in front.held("burst")[0].boot_script
    assert inventory.offers[0].ends_ns == int(end.timestamp()) * SECOND - 30 * MINUTE
    assert inventory.trouble == "g5.xlarge has no EFA. Remove efa, or choose another type."


def test_a_reservation_decides_the_placement_group_where_it_has_a_place(account, front):
    now = datetime.now(UTC)
    block = front.reserve(1, (now - timedelta(hours=1), now + timedelta(days=1)))
    front.reservations[grouped := front.reserve(1)].group = "its-own"
    aws = account(placement_group="tight", reservations=[block, grouped, front.reserve(1)])

    for n, offer in enumerate(aws.list_instances().offers):
        aws.launch(offer.name, launches(f"n{n}"))

    groups = [c.get("Placement.GroupName") for c in front.calls if c["Action"] == "RunInstances"]
    assert groups == [None, "its-own", "tight", "tight"]


def test_the_block_of_an_ultraserver_ends_an_hour_early():
    end = datetime(2030, 1, 1, 11, 30, tzinfo=UTC)
    block = {"CapacityReservationId": "cr-1", "ReservationType": "capacity-block", "EndDate": end}
    block |= {"State": "active", "AvailabilityZone": "a", "AvailableInstanceCount": 18}

    ends_ns = reservation_of(block | {"InstanceType": "p6e-gb200.36xlarge"}).ends_ns

    assert ends_ns == int(end.timestamp()) * SECOND - 60 * MINUTE


def test_a_server_that_may_not_describe_subnets_still_launches(account, front, subnets):
    front.failures["DescribeSubnets"] = [(403, "UnauthorizedOperation")]

    account(subnets=subnets).launch(OFFER, launches("a"))

    assert f"--label=zone={subnets[0]}" in front.held("burst")[0].boot_script


def test_a_reservation_in_a_zone_without_a_subnet_is_one_reason(account, front, subnets):
    inventory = account(subnets=subnets[:1], reservations=front.reserve(1)).list_instances()

    assert inventory.trouble.endswith("is in us-east-1b, and no subnet is. Add one to subnets.")


def test_a_launch_template_brings_the_image_and_the_pool_can_resize_its_disk(account, front, ec2):
    data = {"ImageId": SPEC["image"]}
    ec2.create_launch_template(LaunchTemplateName="gpu-node", LaunchTemplateData=data)
    aws = account(launch_template="gpu-node:1", image=None, disk="200GiB")

    aws.launch(OFFER, launches("a"))

    call = front.calls[-1]
    assert [call[f"LaunchTemplate.{key}"] for key in ("LaunchTemplateName", "Version")] == [
        "gpu-node",
        "1",
    ]
    assert (call["ImageId"], call["BlockDeviceMapping.1.Ebs.VolumeSize"]) == (SPEC["image"], "200")
    with pytest.raises(Declined, match="InvalidLaunchTemplateName"):
        account(launch_template="absent", image=None, disk="200GiB").launch(OFFER, launches("b"))


def test_nothing_of_a_launch_template_outlasts_its_instance(account, front, ec2):
    root = ec2.describe_images(ImageIds=[SPEC["image"]])["Images"][0]["RootDeviceName"]
    kept = {"VolumeSize": 50, "VolumeType": "gp3", "Iops": 9000, "DeleteOnTermination": False}
    data = {"DisableApiTermination": True, "DisableApiStop": True}
    data["BlockDeviceMappings"] = [
        {"DeviceName": root, "Ebs": kept | {"Encrypted": True}},
        {"DeviceName": "/dev/sdf", "Ebs": kept},
    ]
    ec2.create_launch_template(LaunchTemplateName="careful", LaunchTemplateData=data)

    account(launch_template="careful", disk_type="gp2").launch(OFFER, launches("a"))

    call = front.calls[-1]
    keys = "DeleteOnTermination", "Encrypted", "VolumeSize", "VolumeType", "Iops"
    assert [[call.get(f"BlockDeviceMapping.{n}.Ebs.{key}") for key in keys] for n in (1, 2)] == [
        ["true", "true", "50", "gp2", None],
        ["true", None, "50", "gp3", "9000"],
    ]
    assert call["DisableApiTermination"] == call["DisableApiStop"] == "false"


def test_a_launch_template_cannot_turn_an_on_demand_node_into_spot(account, ec2):
    market = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "persistent"}}
    data = {"InstanceMarketOptions": market}
    ec2.create_launch_template(LaunchTemplateName="cheap", LaunchTemplateData=data)

    with pytest.raises(Declined, match="asks for spot instances"):
        account(launch_template="cheap").launch(OFFER, launches("a"))
