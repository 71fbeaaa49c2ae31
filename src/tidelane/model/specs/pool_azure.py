"""A pool of virtual machines on Microsoft Azure."""

import re
from typing import Literal

from pydantic import field_validator

from tidelane.model.specs.fields import Text, Texts
from tidelane.model.specs.pool_cloud import CloudPoolSpec


class AzurePoolSpec(CloudPoolSpec):
    ANCHORS = ("region", "subscription", "resource_group")

    provider: Literal["azure"]
    subscription: Text | None = None
    """The subscription's id."""
    resource_group: Text | None = None
    """Where its machines, disks and network interfaces are made."""
    instance_type: Texts = ()
    """One machine size, or several to fall back on."""
    image: Text | None = None
    """`publisher:offer:sku:version`, or an image's id. It needs cloud-init and the GPU driver."""
    zones: Texts = ()
    """Zones to try in order, such as `[1, 2]`. Without them, machines are in no zone."""
    subnet: Text | None = None
    """The subnet's id."""
    ssh_key: Text | None = None
    """A public key for the user `azureuser`. Azure makes no Linux machine without a login."""
    identity: Text | None = None
    """The id of a user-assigned managed identity for its machines."""
    disk_type: Text | None = None
    """Its type, such as `Premium_LRS`."""
    infiniband: bool = False
    """Use only sizes that have InfiniBand. It needs `scale_set`."""
    scale_set: Text | None = None
    """The name or id of a flexible scale set that its machines join."""
    placement_group: Text | None = None
    """The name or id of a proximity placement group."""
    reservations: Texts = ()
    """Capacity reservations, each as `GROUP/NAME` or by its id. They are used first."""

    @field_validator("image")
    @classmethod
    def _is_an_image(cls, image: str | None) -> str | None:
        if image and not re.fullmatch(r"/.+|[^:]+(:[^:]+){3}", image):
            raise ValueError("it is no image. Write publisher:offer:sku:version, or an image's id.")
        return image

    @field_validator("zones")
    @classmethod
    def _are_numbers(cls, zones: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch("[1-9]", zone) for zone in zones):
            raise ValueError("Azure's zones are numbers. Write them like [1, 2].")
        return zones

    @property
    def required(self) -> tuple[str, ...]:
        where = "subscription", "resource_group", "region", "subnet"
        return *where, *super().required, "ssh_key", *(["scale_set"] if self.infiniband else [])
