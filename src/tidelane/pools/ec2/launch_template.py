"""A launch template's name, and what of the template a launch must override."""

from collections.abc import Mapping
from typing import Any

_PROTECTIONS = ("DisableApiTermination", "DisableApiStop")
"""With either one, EC2 refuses to terminate the instance."""


def reference_of(written: str) -> dict[str, str]:
    name, _, version = written.partition(":")
    key = "LaunchTemplateId" if name.startswith("lt-") else "LaunchTemplateName"
    return {key: name, "Version": version or "$Default"}


def unprotected(template: Mapping[str, Any]) -> dict[str, bool]:
    return {name: False for name in _PROTECTIONS if template.get(name)}


def asks_for_spot(template: Mapping[str, Any]) -> bool:
    return bool(template.get("InstanceMarketOptions", {}).get("MarketType") == "spot")


def block_devices(
    template: Mapping[str, Any], given: Mapping[str, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """The template's volumes with the `given` settings, by device. All go with the instance.

    A launch's entry replaces the template's for that device, so its encryption is repeated.
    """
    mappings = template.get("BlockDeviceMappings", ())
    volumes = {each["DeviceName"]: each["Ebs"] for each in mappings if "Ebs" in each}
    for device, settings in given.items():
        volume = dict(volumes.get(device, {}))
        if settings.get("VolumeType") not in (None, volume.get("VolumeType")):
            volume.pop("Iops", None)
            volume.pop("Throughput", None)
        volumes[device] = {**volume, **settings}
    return [
        {"DeviceName": device, "Ebs": {**volume, "DeleteOnTermination": True}}
        for device, volume in volumes.items()
    ]
