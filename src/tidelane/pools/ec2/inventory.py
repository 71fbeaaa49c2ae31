"""EC2's descriptions as hardware, reservations and instances."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tidelane.model.fleet import Instance, InstanceState
from tidelane.model.hardware import Device, Hardware, vendor_of
from tidelane.model.units import MINUTE, NEVER, SECOND
from tidelane.pools.cloud.offers import Reservation

CLUSTER_TAG, POOL_TAG, NODE_TAG = "tidelane:cluster", "tidelane:pool", "tidelane:node"

_QUANTITY_TAG = "aws:ec2capacityreservation:incrementalRequestedQuantity"
_ULTRASERVER = re.compile(r"p\d+e-gb\d|trn\d+u\.")
_STATES = {
    "pending": InstanceState.PENDING,
    "running": InstanceState.HELD,
    "terminated": InstanceState.GONE,
}


def hardware_of(info: Mapping[str, Any]) -> Hardware:
    cpu_milli = info["VCpuInfo"]["DefaultVCpus"] * 1000
    return Hardware(tuple(_devices(info)), cpu_milli, info["MemoryInfo"]["SizeInMiB"])


def reservation_of(described: Mapping[str, Any]) -> Reservation | None:
    if described["State"] not in ("active", "scheduled"):
        return None
    active, ends_ns = described["State"] == "active", NEVER
    if end := described.get("EndDate"):
        ends_ns = int(end.timestamp()) * SECOND - _clearing_ns(described)
    return Reservation(
        described["CapacityReservationId"],
        described["InstanceType"],
        described["AvailabilityZone"],
        described["AvailableInstanceCount"] if active else _promised(described),
        0 if active else int(described["StartDate"].timestamp()) * SECOND,
        ends_ns,
    )


def is_block(described: Mapping[str, Any]) -> bool:
    return described.get("ReservationType") == "capacity-block"


def node_of(described: Mapping[str, Any]) -> str:
    return str(_tags(described).get(NODE_TAG) or described["InstanceId"])


def instance_of(described: Mapping[str, Any], under_notice: set[str]) -> Instance:
    id_, status = described["InstanceId"], described["State"]["Name"]
    state, note = _STATES.get(status, InstanceState.ENDING), ""
    code = described.get("StateReason", {}).get("Code", "")
    if state in (InstanceState.ENDING, InstanceState.GONE):
        cause = f" ({code})" if re.match(r"(Server|Client)\.", code) else ""
        note = f"{'stopped' if status.startswith('stop') else 'terminated'}{cause}"
    elif id_ in under_notice:
        state, note = InstanceState.ENDING, "given a spot notice"
    return Instance(node_of(described), state, id_, note)


def _tags(described: Mapping[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in described.get("Tags", ())}


def _promised(described: Mapping[str, Any]) -> int:
    """Until a reservation begins, its counts are 0 and only a tag has its size."""
    return int(_tags(described).get(_QUANTITY_TAG) or described["TotalInstanceCount"])


def _clearing_ns(described: Mapping[str, Any]) -> int:
    """How long before its end EC2 begins to terminate the instances of a Capacity Block."""
    if not is_block(described):
        return 0
    return (60 if _ULTRASERVER.match(described["InstanceType"]) else 30) * MINUTE


def _devices(info: Mapping[str, Any]) -> Iterator[Device]:
    for gpus in info.get("GpuInfo", {}).get("Gpus", ()):
        model, memory_mib = gpus["Name"].upper(), gpus["MemoryInfo"]["SizeInMiB"]
        vendor = vendor_of(f"{gpus.get('Manufacturer', '')} {model}")
        # A type with a fraction of a GPU has a count of 0, and shows one device.
        yield from [Device(model, memory_mib, vendor=vendor)] * max(gpus["Count"], 1)
