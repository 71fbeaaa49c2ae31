"""The blocking calls to EC2. They run in a subprocess of the server."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from ipaddress import ip_address
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tidelane.model.errors import TidelaneError
from tidelane.model.fleet import Instance, InstanceState, Inventory
from tidelane.model.specs.pool_ec2 import Ec2PoolSpec
from tidelane.model.units import GIB
from tidelane.pools.ec2 import inventory
from tidelane.pools.provider import Declined

MAX_BOOT_BYTES = 16 * 1024
PAGE = 1000

_TRY_ANOTHER_ZONE = (
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "InsufficientFreeAddressesInSubnet",
    "SpotMaxPriceTooLow",
    "Unsupported",
)
_NOTICES = ["marked-for-termination", "marked-for-stop", "marked-for-hibernation"]


class InstanceLaunch(NamedTuple):
    node: str
    boot_script: str


class Ec2Error(TidelaneError):
    code = ""
    certain = False
    """EC2 answered the first attempt with a refusal, so nothing was done."""


class Ec2Client:
    def __init__(self, written: Mapping[str, Any], cluster: str, server_url: str) -> None:
        import boto3
        from botocore.config import Config

        self._spec = spec = Ec2PoolSpec.model_validate(written)
        self._tags = {inventory.CLUSTER_TAG: cluster, inventory.POOL_TAG: spec.name}
        self._server_url = server_url
        self._types: dict[str, Mapping[str, Any] | None] = {}
        self._ids_by_node: dict[str, list[str]] = {}
        self._discarded: set[str] = set()
        """Begun in a zone that then ran short. A stale read may show them and not their heirs."""
        self._zones: list[dict[str, Any]] = [{"SubnetId": subnet} for subnet in spec.subnets]
        self._zones = self._zones or [{"Placement": {"AvailabilityZone": z}} for z in spec.zones]
        # The standard mode backs off from throttling, which the default mode does less well.
        retries = {"mode": "standard", "total_max_attempts": 4}
        config = Config(retries=retries, connect_timeout=5, read_timeout=20)
        with _translated_errors():
            session = boto3.Session(profile_name=spec.profile, region_name=spec.region)
            # A client that was made without credentials would never look for them again.
            if session.get_credentials() is None:
                raise Ec2Error(
                    "the server has no AWS credentials. Give it an instance role, or set "
                    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile."
                )
            self._client_of = partial(session.client, config=config)
            self._ec2 = self._client_of("ec2")

    def list_instances(self) -> Inventory:
        region = self._ec2.meta.region_name
        with _translated_errors():
            types = {name: self._type(name) for name in self._spec.instance_type}
            instances = self._instances()
        if trouble := self._why_none_could_join():
            return Inventory((), instances, trouble)
        if unknown := [name for name, info in types.items() if not info]:
            trouble = f"{region} has no instance type {', '.join(unknown)}. Correct instance_type."
        offers = inventory.offers_of(self._spec, region, filter(None, types.values()))
        return Inventory(tuple(offers), instances, trouble)

    def launch(self, offer: str, launches: Sequence[InstanceLaunch]) -> None:
        """All in one zone. Each instance is a call of its own, since each has its own ticket."""
        if any(len(each.boot_script.encode()) > MAX_BOOT_BYTES for each in launches):
            raise Declined("its boot data is above EC2's limit of 16KiB. Shorten setup.")
        try:
            common = self._settings(offer)
        except Ec2Error as failure:
            raise Declined(str(failure)) from None
        for zone in list(self._zones) or [{}]:
            started: dict[str, str] = {}
            try:
                for each in launches:
                    started[each.node] = self._run(each, common | zone)
            except Ec2Error as failure:
                short = failure.code in _TRY_ANOTHER_ZONE
                if short and zone:
                    self._zones.remove(zone)
                    self._zones.append(zone)
                if started:
                    self.terminate(started)
                    self._discarded.update(started.values())
                if not short and (started or not failure.certain):
                    raise
                if not short:
                    raise Declined(str(failure)) from None
            else:
                return
        raise Declined(f"EC2 has no capacity for {offer} in any of its zones")

    def terminate(self, handles: Mapping[str, str]) -> None:
        """One at a time, since one id that EC2 does not know yet would fail them all."""
        ids = {
            id_ for node, known in handles.items() for id_ in self._ids_by_node.get(node, [known])
        }
        for id_ in sorted(filter(None, ids)):
            try:
                with _translated_errors():
                    self._ec2.terminate_instances(InstanceIds=[id_])
            except Ec2Error as failure:
                if failure.code != "InvalidInstanceID.NotFound":
                    raise

    def _type(self, name: str) -> Mapping[str, Any] | None:
        if name not in self._types:
            try:
                with _translated_errors():
                    found = self._ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]
            except Ec2Error as failure:
                if not failure.code.startswith(("InvalidInstanceType", "InvalidParameterValue")):
                    raise
                found = []
            self._types[name] = found[0] if found else None
        return self._types[name]

    def _instances(self) -> tuple[Instance, ...]:
        ours = [{"Name": f"tag:{key}", "Values": [value]} for key, value in self._tags.items()]
        descriptions = [
            described
            for reservation in self._all("describe_instances", "Reservations", ours)
            for described in reservation["Instances"]
            if described["InstanceId"] not in self._discarded
        ]
        under_notice: set[str] = set()
        if any(described.get("InstanceLifecycle") == inventory.SPOT for described in descriptions):
            marked = [{"Name": "status-code", "Values": _NOTICES}]
            requests = self._all("describe_spot_instance_requests", "SpotInstanceRequests", marked)
            under_notice = {request.get("InstanceId", "") for request in requests}
        instances: dict[str, Instance] = {}
        self._ids_by_node = defaultdict(list)
        for instance in (
            inventory.instance_of(described, under_notice) for described in descriptions
        ):
            if instance.state is not InstanceState.GONE:
                self._ids_by_node[instance.machine].append(instance.handle)
            if instance.state is not InstanceState.GONE or instance.machine not in instances:
                instances[instance.machine] = instance
        return tuple(instances.values())

    def _all(self, call: str, key: str, filters: list[Any]) -> Iterator[Mapping[str, Any]]:
        paginator = self._ec2.get_paginator(call)
        for page in paginator.paginate(Filters=filters, PaginationConfig={"PageSize": PAGE}):
            yield from page[key]

    def _settings(self, offer: str) -> dict[str, Any]:
        spec, (instance_type, _, market) = self._spec, offer.rpartition("/")
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        settings = {
            "ImageId": spec.image,
            "InstanceType": instance_type,
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": {"HttpTokens": "required"},
            "KeyName": spec.key_name,
            "SecurityGroupIds": list(spec.security_groups),
            "IamInstanceProfile": spec.instance_profile and {"Name": spec.instance_profile},
            "InstanceMarketOptions": market == inventory.SPOT
            and {"MarketType": "spot", "SpotOptions": spot},
            **self._root_volume(),
        }
        return {name: value for name, value in settings.items() if value}

    def _root_volume(self) -> dict[str, Any]:
        spec = self._spec
        given = {
            "VolumeSize": spec.disk and -(-spec.disk // GIB),
            "VolumeType": spec.disk_type,
            "Throughput": spec.disk_throughput,
            "Iops": spec.disk_iops,
        }
        if not (volume := {name: value for name, value in given.items() if value}):
            return {}
        with _translated_errors():
            images = self._ec2.describe_images(ImageIds=[image := self._image_id()])["Images"]
        if not images:
            raise Ec2Error(f"there is no image {image}. Correct image.")
        ebs = {**volume, "DeleteOnTermination": True}
        mapping = {"DeviceName": images[0]["RootDeviceName"], "Ebs": ebs}
        return {"ImageId": image, "BlockDeviceMappings": [mapping]}

    def _image_id(self) -> str:
        """A launch takes the name of a parameter for an image, but a description needs the id."""
        image = self._spec.image or ""
        if (name := image.removeprefix("resolve:ssm:")) == image:
            return image
        if not (found := self._client_of("ssm").get_parameters(Names=[name])["Parameters"]):
            raise Ec2Error(f"there is no parameter {name}. Correct image.")
        return str(found[0]["Value"])

    def _run(self, launch: InstanceLaunch, settings: Mapping[str, Any]) -> str:
        named = {
            "Name": launch.node,
            **self._spec.tags,
            **self._tags,
            inventory.NODE_TAG: launch.node,
        }
        tags = [{"Key": key, "Value": value} for key, value in named.items()]
        # EC2 takes a token again only with the same parameters, so each zone gets its own.
        token = hashlib.sha256(repr((named, settings)).encode()).hexdigest()
        with _translated_errors():
            answer = self._ec2.run_instances(
                MinCount=1,
                MaxCount=1,
                ClientToken=token,
                UserData=launch.boot_script,
                TagSpecifications=[
                    {"ResourceType": r, "Tags": tags} for r in ("instance", "volume")
                ],
                **settings,
            )
        return str(answer["Instances"][0]["InstanceId"])

    def _why_none_could_join(self) -> str:
        if _is_local(self._server_url):
            if not _is_local(self._ec2.meta.endpoint_url) and not self._spec.emulate_gpus:
                return (
                    f"instances cannot reach the server at {self._server_url}. "
                    "Start it with --listen, --advertise-url and --tls-cert."
                )
        elif not self._server_url.startswith("https:"):
            return "instances join only over TLS. Start the server with --tls-cert and --tls-key."
        return ""


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextmanager
def _translated_errors() -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        detail, info = error.response.get("Error", {}), error.response.get("ResponseMetadata", {})
        message = str(detail.get("Message", "")).partition(" Encoded authorization")[0]
        failure = Ec2Error(f"EC2 refused {error.operation_name}: {detail.get('Code')}: {message}")
        failure.code = str(detail.get("Code"))
        failure.certain = info.get("HTTPStatusCode", 500) < 500 and not info.get("RetryAttempts")
        raise failure from None
    except exceptions.NoRegionError:
        raise Ec2Error('it has no region. Add one, like "region: us-east-1".') from None
    except exceptions.CredentialRetrievalError:  # Its text is a helper's output, secrets and all.
        raise Ec2Error("the server could not fetch its AWS credentials.") from None
    except exceptions.BotoCoreError as error:
        raise Ec2Error(f"cannot use EC2: {error}") from None
