"""The blocking calls to EC2. They run in a subprocess of the server."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tidelane.model.fleet import Instance
from tidelane.model.hardware import Hardware
from tidelane.model.specs.pool_ec2 import Ec2PoolSpec
from tidelane.pools.cloud.client import CloudClient, CloudError, InstanceLaunch, UnfitType
from tidelane.pools.cloud.offers import SPOT, Purchase, Reservation
from tidelane.pools.ec2 import inventory, launch_template
from tidelane.pools.ec2.settings import instance_settings, root_volume

PAGE = 1000

_TRY_ANOTHER_ZONE = (
    "InsufficientInstanceCapacity",
    "InsufficientCapacity",
    "InsufficientFreeAddressesInSubnet",
    "ReservationCapacityExceeded",
    "SpotMaxPriceTooLow",
    "Unsupported",
)
_NOTICES = ["marked-for-termination", "marked-for-stop", "marked-for-hibernation"]


class Ec2Client(CloudClient[Ec2PoolSpec]):
    NAME = "EC2"
    PACKAGES = ("boto3",)
    MAX_BOOT_KIB = 16
    LISTS_THE_ENDED = True  # For an hour.

    def __init__(self, spec: Ec2PoolSpec, cluster: str, server_url: str) -> None:
        import boto3
        from botocore.config import Config

        super().__init__(spec, cluster, server_url)
        self._tags = {inventory.CLUSTER_TAG: cluster, inventory.POOL_TAG: spec.name}
        self._networks: dict[str, Mapping[str, Any]] = {}
        """By instance type."""
        self._subnet_zones: dict[str, str] = {}
        self._described: dict[str, Mapping[str, Any]] = {}
        """By reservation."""
        # The standard mode backs off from throttling, which the default mode does less well.
        retries = {"mode": "standard", "total_max_attempts": 4}
        config = Config(retries=retries, connect_timeout=5, read_timeout=20)
        with _translated_errors():
            session = boto3.Session(profile_name=spec.profile, region_name=spec.region)
            # A client that was made without credentials would never look for them again.
            if session.get_credentials() is None:
                raise CloudError(
                    "the server has no AWS credentials. Give it an instance role, or set "
                    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile."
                )
            self._client_of = partial(session.client, config=config)
            self._ec2 = self._client_of("ec2")
        self.region, self.endpoint = self._ec2.meta.region_name, self._ec2.meta.endpoint_url

    def machine_type(self, name: str) -> Hardware | None:
        with _unless("InvalidInstanceType", "InvalidParameterValue"):
            for info in self._ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]:
                self._networks[name] = network = info.get("NetworkInfo", {})
                if self.spec.efa and not network.get("EfaSupported"):
                    raise UnfitType(f"{name} has no EFA. Remove efa, or choose another type.")
                return inventory.hardware_of(info)
        return None

    def reservation(self, name: str) -> Reservation | None:
        with _unless("InvalidCapacityReservationId"):
            answer = self._ec2.describe_capacity_reservations(CapacityReservationIds=[name])
            for described in answer["CapacityReservations"]:
                self._described[name] = described
                found = inventory.reservation_of(described)
                if found and self.spec.subnets and not self._subnets_in(found.zone):
                    message = f"{name} is in {found.zone}, and no subnet is. Add one to subnets."
                    raise CloudError(message, certain=True)
                return found
        message = f"{self.region} has no capacity reservation {name}. Correct reservations."
        raise CloudError(message, certain=True)

    def instances(self) -> list[Instance]:
        ours = [{"Name": f"tag:{key}", "Values": [value]} for key, value in self._tags.items()]
        descriptions = [
            described
            for reservation in self._all("describe_instances", "Reservations", ours)
            for described in reservation["Instances"]
        ]
        under_notice: set[str] = set()
        if any(described.get("InstanceLifecycle") == SPOT for described in descriptions):
            marked = [{"Name": "status-code", "Values": _NOTICES}]
            requests = self._all("describe_spot_instance_requests", "SpotInstanceRequests", marked)
            under_notice = {request.get("InstanceId", "") for request in requests}
        return [inventory.instance_of(described, under_notice) for described in descriptions]

    def zones(self, purchase: Purchase) -> Sequence[str]:
        """Subnets stand in for zones where the pool has any."""
        if not self.spec.subnets:
            return super().zones(purchase)
        held = purchase.reservation
        return self._subnets_in(held.zone) if held else self.spec.subnets

    def zone_label(self, zone: str) -> str:
        with _unless("UnauthorizedOperation"):
            return self._zone_of(zone) if self.spec.subnets else zone
        return zone

    def start(
        self, purchase: Purchase, zone: str, launches: Sequence[InstanceLaunch]
    ) -> Iterator[str]:
        """Each instance is a call of its own, since each has its own ticket."""
        held = self._described[purchase.reservation.id] if purchase.reservation else {}
        network = self._networks[purchase.instance_type]
        settings = instance_settings(self.spec, purchase, zone, network, held)
        try:
            template = self._template(purchase)
            settings |= launch_template.unprotected(template) | self._volumes(template)
        except CloudError as failure:
            raise CloudError(str(failure), certain=True) from None
        for launch in launches:
            yield self._run(launch, settings)

    def delete(self, handle: str) -> None:
        with _unless("InvalidInstanceID.NotFound"):
            self._ec2.terminate_instances(InstanceIds=[handle])

    def _all(self, call: str, key: str, filters: list[Any]) -> list[Mapping[str, Any]]:
        paginator = self._ec2.get_paginator(call)
        with _translated_errors():
            pages = paginator.paginate(Filters=filters, PaginationConfig={"PageSize": PAGE})
            return [item for page in pages for item in page[key]]

    def _subnets_in(self, zone: str) -> list[str]:
        return [subnet for subnet in self.spec.subnets if self._zone_of(subnet) == zone]

    def _zone_of(self, subnet: str) -> str:
        if subnet not in self._subnet_zones:
            with _translated_errors():
                [described] = self._ec2.describe_subnets(SubnetIds=[subnet])["Subnets"]
            self._subnet_zones[subnet] = described["AvailabilityZone"]
        return self._subnet_zones[subnet]

    def _template(self, purchase: Purchase) -> Mapping[str, Any]:
        if not (name := self.spec.launch_template):
            return {}
        reference = launch_template.reference_of(name)
        versions = [reference.pop("Version")]
        with _translated_errors():
            answer = self._ec2.describe_launch_template_versions(**reference, Versions=versions)
        template: Mapping[str, Any] = answer["LaunchTemplateVersions"][0]["LaunchTemplateData"]
        # A launch cannot undo it, and a persistent request would replace each instance that ends.
        if launch_template.asks_for_spot(template) and purchase.market != SPOT:
            raise CloudError(
                f"the launch template {name} asks for spot instances. "
                "Take that out of it, and use the pool's field spot."
            )
        return template

    def _volumes(self, template: Mapping[str, Any]) -> dict[str, Any]:
        settings, given = {}, {}
        if volume := root_volume(self.spec):
            with _translated_errors():
                image = self._image_id(self.spec.image or template.get("ImageId", ""))
                images = self._ec2.describe_images(ImageIds=[image])["Images"]
            if not images:
                raise CloudError(f"there is no image {image}. Correct image.")
            settings, given = {"ImageId": image}, {images[0]["RootDeviceName"]: volume}
        mappings = launch_template.block_devices(template, given)
        return {**settings, "BlockDeviceMappings": mappings} if mappings else {}

    def _image_id(self, image: str) -> str:
        """A launch takes the name of a parameter for an image, but a description needs the id."""
        if (name := image.removeprefix("resolve:ssm:")) == image:
            return image
        if not (found := self._client_of("ssm").get_parameters(Names=[name])["Parameters"]):
            raise CloudError(f"there is no parameter {name}. Correct image.")
        return str(found[0]["Value"])

    def _run(self, launch: InstanceLaunch, settings: Mapping[str, Any]) -> str:
        named = {
            "Name": launch.node,
            **self.spec.tags,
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


@contextmanager
def _unless(*codes: str) -> Iterator[None]:
    """An error whose code begins with one of these only ends the block."""
    try:
        with _translated_errors():
            yield
    except CloudError as failure:
        if not failure.code.startswith(codes):
            raise


@contextmanager
def _translated_errors() -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        detail, info = error.response.get("Error", {}), error.response.get("ResponseMetadata", {})
        message = str(detail.get("Message", "")).partition(" Encoded authorization")[0]
        code = str(detail.get("Code"))
        certain = info.get("HTTPStatusCode", 500) < 500 and not info.get("RetryAttempts")
        message = f"EC2 refused {error.operation_name}: {code}: {message}"
        raise CloudError(message, code, certain, short=code in _TRY_ANOTHER_ZONE) from None
    except exceptions.NoRegionError:
        raise CloudError('it has no region. Add one, like "region: us-east-1".') from None
    except exceptions.CredentialRetrievalError:  # Its text is a helper's output, secrets and all.
        raise CloudError("the server could not fetch its AWS credentials.") from None
    except exceptions.BotoCoreError as error:
        raise CloudError(f"cannot use EC2: {error}") from None
