"""A pool of instances on Google Compute Engine."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, ValidationInfo, field_validator

from tidelane.model.specs.fields import Text, Texts
from tidelane.model.specs.pool_cloud import CloudPoolSpec

NAME = r"[a-z](?:[-a-z0-9]{0,61}[a-z0-9])?"
"""What Compute Engine takes as the name of anything."""
_PROJECT = rf"(?:[-a-z0-9.]+:)?(?:{NAME}|\d{{1,19}})"


def _like(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"Compute Engine does not take {text!r:.80}. Write it like {example}.")
        return text

    return AfterValidator(check)


_TEMPLATE = rf"(?:(?:projects/{_PROJECT}/)?(?:global|regions/{NAME})/instanceTemplates/)?{NAME}"


class GcePoolSpec(CloudPoolSpec):
    ANCHORS = ("region", "project", "credentials_file")

    provider: Literal["gce"]
    region: Annotated[Text, _like(NAME, "us-central1")] | None = None
    project: Annotated[Text, _like(_PROJECT, "my-project")] | None = None
    """The project's id. The default is that of the server's credentials."""
    credentials_file: Text | None = None
    """A service account's key on the server. The default is its Application Default Credentials."""
    image: Text | None = None
    """Such as `projects/P/global/images/family/F`. It needs the GPU driver, and Tidelane or a
    `setup` line."""
    zones: Texts = ()
    """Zones to try in order. The default is all those of the region that have the machine type."""
    reservations: Texts = ()
    """Reservations and future reservations, as `ZONE/NAME` or `PROJECT/ZONE/NAME`."""
    disk_type: Text | None = None
    """Its type, such as `hyperdisk-balanced`."""
    instance_template: Annotated[Text, _like(_TEMPLATE, "gpu-node")] | None = None
    """A global template's name, or a path such as `regions/R/instanceTemplates/NAME`."""
    subnet: Text | None = None
    """A name or a path. Without it, the template's network or the one called `default`."""
    public_ip: bool = False
    """Give each instance an external address. Without one it needs Cloud NAT to reach out."""
    network_tags: Texts = ()
    """What firewall rules know its instances by."""
    service_account: Text | None = None
    """The address of the account that its instances, and every job on them, act as."""
    gvnic: bool = False
    """Use gVNIC for the first interface, on machine types where that is not the default."""
    gvnic_subnets: Texts = ()
    """One more gVNIC interface in each of these, as GPUDirect needs."""
    rdma_subnets: Texts = ()
    """An RDMA interface in each of these."""
    placement_policy: Text | None = None
    """A name or a path."""

    @field_validator("zones")
    @classmethod
    def _are_of_the_region(cls, zones: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        for zone in zones:
            _check_zone(zone, info)
        return zones

    @field_validator("reservations")
    @classmethod
    def _name_a_zone(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        for name in names:
            if not re.fullmatch(rf"(?:{_PROJECT}/)?{NAME}/{NAME}", name):
                raise ValueError(f"{name!r:.80} is not a reservation. Write ZONE/NAME.")
            _check_zone(name.split("/")[-2], info)
        return names

    @field_validator("tags")
    @classmethod
    def _are_labels(cls, tags: dict[str, str]) -> dict[str, str]:
        for key, value in tags.items():
            if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}"):
                raise ValueError(
                    f"{key!r:.80} cannot be a label. Keys and values take up to 63 lowercase "
                    "letters, digits, - and _, and a key starts with a letter."
                )
        return tags

    @property
    def required(self) -> tuple[str, ...]:
        needless = "image" if self.instance_template else ""
        subnet = ("subnet",) if self.gvnic_subnets or self.rdma_subnets else ()
        return ("region", *(field for field in super().required if field != needless), *subnet)


def _check_zone(zone: str, info: ValidationInfo) -> None:
    region = info.data.get("region")
    if region and not (re.fullmatch(NAME, zone) and zone.startswith(f"{region}-")):
        raise ValueError(f"{zone!r:.80} is not a zone of {region}. Write it like {region}-a.")
