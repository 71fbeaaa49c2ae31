"""What a machine size has, from Azure's list of SKUs. The list counts GPUs but names no model."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tidelane.model.hardware import Device, Hardware, known_memory_mib, vendor_of
from tidelane.model.specs.pool_azure import AzurePoolSpec
from tidelane.model.units import GIB
from tidelane.pools.cloud.client import UnfitType

_CARDS = {
    r"ND96asr_v4": ("A100", 40),
    r"NC\d+\w*_H100_v5": ("H100 NVL", 94),
    r"NC\d+r?s_v3": ("V100", 16),
    r"ND40rs_v2": ("V100", 32),
    r"NV6ads_A10_v5": ("A10", 4),
    r"NV12ads_A10_v5": ("A10", 8),
    r"NV18ads_A10_v5": ("A10", 12),
}
"""Models and GiB, for the sizes whose names do not tell them."""
_COUNTS = {"Standard_ND96isr_H100_v5": 8}
"""Where the list is wrong. It says 12: https://github.com/Azure/azure-cli/issues/31176."""


class Size(NamedTuple):
    hardware: Hardware
    accelerated_networking: bool
    zones: frozenset[str]
    """Those in which this subscription can have it."""


def size_of(sku: Mapping[str, Any], spec: AzurePoolSpec) -> Size:
    name, has = sku["name"], {each["name"]: each["value"] for each in sku.get("capabilities", ())}
    zones = {zone for place in sku.get("locationInfo", ()) for zone in place.get("zones", ())}
    for restriction in sku.get("restrictions", ()):
        if restriction["type"] == "Location":
            raise UnfitType(
                f"this subscription cannot have {name} in {spec.region} "
                f"({restriction.get('reasonCode')}). Ask Azure for it, or correct instance_type."
            )
        zones -= set(restriction.get("restrictionInfo", {}).get("zones", ()))
    if spec.zones and zones.isdisjoint(spec.zones):
        raise UnfitType(
            f"{name} is in none of its zones, but in {', '.join(sorted(zones)) or 'no zone'}. "
            "Correct zones."
        )
    if spec.infiniband and has.get("RdmaEnabled") != "True":
        raise UnfitType(f"{name} has no InfiniBand. Correct instance_type, or remove infiniband.")
    hardware = Hardware(
        _devices(name, _COUNTS.get(name, int(has.get("GPUs", 0))), spec),
        int(has.get("vCPUsAvailable", has["vCPUs"])) * 1000,
        int(float(has["MemoryGB"]) * GIB),
    )
    return Size(hardware, has.get("AcceleratedNetworkingEnabled") == "True", frozenset(zones))


def _devices(size: str, count: int, spec: AzurePoolSpec) -> tuple[Device, ...]:
    if not count:
        return ()
    cards = [(m, gib * GIB) for name, (m, gib) in _CARDS.items() if re.search(f"_{name}$", size)]
    models = [*size.split("_")[2:], *(spec.gpu.models if spec.gpu else ())]
    cards += [(m, mib) for m in models if (mib := known_memory_mib(m))]
    if spec.gpu and spec.gpu.models and spec.gpu_memory:
        cards.append((spec.gpu.models[0], spec.gpu_memory))
    if not cards:
        raise UnfitType(f"Azure does not say which GPUs {size} has. Add gpu and gpu_memory.")
    model, memory_mib = cards[0]
    return (Device(model, memory_mib, vendor=vendor_of(model)),) * count
