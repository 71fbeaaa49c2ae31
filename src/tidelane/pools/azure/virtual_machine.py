"""The description from which Azure makes one machine, with its disk and network interface."""

import re
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from tidelane.model.specs.pool_azure import AzurePoolSpec
from tidelane.model.units import GIB
from tidelane.pools.cloud.offers import SPOT, Purchase

ADMIN = "azureuser"
DISK_SUFFIX, INTERFACE_SUFFIX = "-os", "-nic"
"""Azure may add more to an interface's name."""
SHORTAGES = (
    "AllocationFailed",
    "OverconstrainedAllocationRequest",
    "OverconstrainedZonalAllocationRequest",
    "SkuNotAvailable",
    "ZonalAllocationFailed",
)
"""The codes with which Azure says that a zone has no room for a machine."""

Json = dict[str, Any]


def description(
    spec: AzurePoolSpec,
    purchase: Purchase,
    zone: str,
    name: str,
    tags: Mapping[str, str],
    boot_script: str,
    accelerated_networking: bool,
) -> Json:
    """One call makes all three, and they are deleted together, also by an eviction."""
    properties = {
        "hardwareProfile": {"vmSize": purchase.instance_type},
        "storageProfile": {"imageReference": _image(spec.image or ""), "osDisk": _disk(spec, name)},
        "osProfile": _os_profile(spec, name, boot_script),
        "networkProfile": _network(spec, name, tags, accelerated_networking),
        **_placement(spec, purchase),
    }
    if purchase.market == SPOT:
        # With a price of -1 it is evicted only for capacity, and costs at most on-demand's price.
        properties |= {
            "priority": "Spot",
            "evictionPolicy": "Delete",
            "billingProfile": {"maxPrice": -1},
        }
    identity = {"type": "UserAssigned", "userAssignedIdentities": {spec.identity: {}}}
    return _without_blanks(
        location=spec.region,
        zones=zone and [zone],
        tags=tags,
        identity=spec.identity and identity,
        properties=properties,
    )


def resource_id(spec: AzurePoolSpec, kind: str, name: str) -> str:
    """A name is one in the pool's resource group."""
    group = f"/subscriptions/{spec.subscription}/resourceGroups/{spec.resource_group}"
    return name if name.startswith("/") else f"{group}/providers/Microsoft.Compute/{kind}/{name}"


def reservation_id(spec: AzurePoolSpec, name: str) -> str:
    path = name if name.startswith("/") else name.replace("/", "/capacityReservations/", 1)
    return resource_id(spec, "capacityReservationGroups", path)


def _placement(spec: AzurePoolSpec, purchase: Purchase) -> Json:
    placement: Json = {}
    if spec.scale_set:
        id_ = resource_id(spec, "virtualMachineScaleSets", spec.scale_set)
        placement["virtualMachineScaleSet"] = {"id": id_}
    if purchase.reservation:  # Azure refuses a proximity placement group beside it.
        group = reservation_id(spec, purchase.reservation.id).rsplit("/", 2)[0]
        placement["capacityReservation"] = {"capacityReservationGroup": {"id": group}}
    elif spec.placement_group:
        id_ = resource_id(spec, "proximityPlacementGroups", spec.placement_group)
        placement["proximityPlacementGroup"] = {"id": id_}
    return placement


def _image(image: str) -> Json:
    if not image.startswith("/"):
        return dict(zip(("publisher", "offer", "sku", "version"), image.split(":"), strict=True))
    galleries = {
        "communitygalleries": "communityGalleryImageId",
        "sharedgalleries": "sharedGalleryImageId",
    }
    return {galleries.get(image.split("/")[1].lower(), "id"): image}


def _disk(spec: AzurePoolSpec, name: str) -> Json:
    return _without_blanks(
        name=name + DISK_SUFFIX,
        createOption="FromImage",
        deleteOption="Delete",
        diskSizeGB=spec.disk and -(-spec.disk // GIB),
        managedDisk=spec.disk_type and {"storageAccountType": spec.disk_type},
    )


def _os_profile(spec: AzurePoolSpec, name: str, boot_script: str) -> Json:
    key = {"path": f"/home/{ADMIN}/.ssh/authorized_keys", "keyData": spec.ssh_key}
    return {
        "computerName": re.sub("[^a-zA-Z0-9]", "-", name),
        "adminUsername": ADMIN,
        "customData": b64encode(boot_script.encode()).decode(),
        "linuxConfiguration": {"disablePasswordAuthentication": True, "ssh": {"publicKeys": [key]}},
    }


def _network(spec: AzurePoolSpec, name: str, tags: Mapping[str, str], accelerated: bool) -> Json:
    address = {"name": "primary", "properties": {"primary": True, "subnet": {"id": spec.subnet}}}
    interface = {
        "name": name + INTERFACE_SUFFIX,
        "tags": tags,
        "properties": {
            "primary": True,
            "deleteOption": "Delete",
            "enableAcceleratedNetworking": accelerated,
            "ipConfigurations": [address],
        },
    }
    return {"networkApiVersion": "2022-11-01", "networkInterfaceConfigurations": [interface]}


def _without_blanks(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}
