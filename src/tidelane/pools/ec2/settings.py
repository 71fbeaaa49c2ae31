"""A pool's fields as the arguments of RunInstances."""

from collections.abc import Iterator, Mapping
from typing import Any

from tidelane.model.specs.pool_ec2 import Ec2PoolSpec
from tidelane.model.units import GIB
from tidelane.pools.cloud.offers import SPOT, Purchase
from tidelane.pools.ec2.inventory import is_block
from tidelane.pools.ec2.launch_template import reference_of

_ONE_TIME = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}


def instance_settings(
    spec: Ec2PoolSpec,
    purchase: Purchase,
    zone: str,
    network: Mapping[str, Any],
    reservation: Mapping[str, Any],
) -> dict[str, Any]:
    """`zone` is a subnet if the pool has any, and `network` is the NetworkInfo of the type."""
    subnet = zone if spec.subnets else ""
    placement = {"AvailabilityZone": not subnet and zone, "GroupName": _group(spec, reservation)}
    settings: dict[str, Any] = {
        "LaunchTemplate": spec.launch_template and reference_of(spec.launch_template),
        "ImageId": spec.image,
        "InstanceType": purchase.instance_type,
        "InstanceInitiatedShutdownBehavior": "terminate",
        "MetadataOptions": {"HttpTokens": "required"},
        "KeyName": spec.key_name,
        "IamInstanceProfile": spec.instance_profile and {"Name": spec.instance_profile},
        "Placement": _given(placement),
    }
    if spec.efa:
        place = _given({"SubnetId": subnet, "Groups": list(spec.security_groups)})
        settings["NetworkInterfaces"] = [place | each for each in _efa_interfaces(network)]
    else:
        settings |= {"SubnetId": subnet, "SecurityGroupIds": list(spec.security_groups)}
    if purchase.market == SPOT:
        settings["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": _ONE_TIME}
    elif is_block(reservation):
        settings["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    if purchase.reservation:
        target = {"CapacityReservationId": purchase.reservation.id}
        settings["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
    return _given(settings)


def root_volume(spec: Ec2PoolSpec) -> dict[str, Any]:
    return _given(
        {
            "VolumeSize": spec.disk and -(-spec.disk // GIB),
            "VolumeType": spec.disk_type,
            "Throughput": spec.disk_throughput,
            "Iops": spec.disk_iops,
        }
    )


def _group(spec: Ec2PoolSpec, reservation: Mapping[str, Any]) -> str | None:
    """A Capacity Block takes no placement group, and a reservation made in one takes no other."""
    if is_block(reservation):
        return None
    own: str = reservation.get("PlacementGroupArn", "").partition(":placement-group/")[2]
    return own or spec.placement_group


def _efa_interfaces(network: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """One for each network card. Only the first has an IP address, so routes stay simple."""
    cards = network.get("MaximumNetworkCards", 1)
    adapters = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)
    for card in range(min(cards, adapters + 1)):
        # A type with one card more than adapters keeps its first card for IP traffic.
        first = "efa" if adapters >= cards else "interface"
        yield {
            "NetworkCardIndex": card,
            "DeviceIndex": min(card, 1),
            "InterfaceType": "efa-only" if card else first,
            "DeleteOnTermination": True,
        }


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value}
