"""Compute Engine's resources as hardware, reservations and instances."""

import re
import time
from datetime import datetime

from tidelane.model.fleet import Instance, InstanceState
from tidelane.model.hardware import Device, Hardware, known_memory_mib
from tidelane.model.units import GIB, NEVER, SECOND
from tidelane.pools.cloud.client import UnfitType
from tidelane.pools.cloud.offers import Reservation
from tidelane.pools.gce.api import Json

CLUSTER_LABEL, POOL_LABEL = "tidelane-cluster", "tidelane-pool"
NODE_KEY = "tidelane-node"
"""In an instance's metadata, since a label cannot hold every name."""

_STATES = {
    "PENDING": InstanceState.PENDING,
    "PROVISIONING": InstanceState.PENDING,
    "STAGING": InstanceState.PENDING,
    "RUNNING": InstanceState.HELD,
    "REPAIRING": InstanceState.HELD,
}
_PROMISED = ("APPROVED", "COMMITTED", "PROCURING", "PROVISIONING", "FULFILLED")


def last_part(link: str) -> str:
    return link.rpartition("/")[2]


def hardware_of(machine_type: Json, gpu_memory_mib: int | None) -> Hardware:
    devices: list[Device] = []
    for each in machine_type.get("accelerators", ()):
        if (name := each["guestAcceleratorType"]).startswith("nvidia-"):
            devices += [_device(name, gpu_memory_mib)] * each["guestAcceleratorCount"]
    return Hardware(tuple(devices), machine_type["guestCpus"] * 1000, machine_type["memoryMb"])


def instance_of(resource: Json) -> Instance:
    items = resource.get("metadata", {}).get("items", ())
    node = next((item["value"] for item in items if item["key"] == NODE_KEY), resource["name"])
    handle = f"{last_part(resource['zone'])}/{resource['name']}"
    if state := _STATES.get(resource["status"]):
        return Instance(node, state, handle)
    # TERMINATED means stopped: the instance and its disk are there until they are deleted.
    spot = resource.get("scheduling", {}).get("provisioningModel") == "SPOT"
    return Instance(node, InstanceState.ENDING, handle, "preempted" if spot else "stopped")


def reservation_of(name: str, resource: Json) -> Reservation:
    reserved = resource["specificReservation"]
    usable = int(reserved.get("assuredCount", reserved["count"]))
    return Reservation(
        name,
        reserved["instanceProperties"]["machineType"],
        last_part(resource["zone"]),
        max(usable - int(reserved.get("inUseCount", 0)), 0),
        ends_ns=_instant_ns(resource["deleteAtTime"]) if "deleteAtTime" in resource else NEVER,
    )


def promise_of(name: str, future: Json) -> Reservation | None:
    """A future reservation that has not been delivered."""
    window, reserved = future["timeWindow"], future["specificSkuProperties"]
    starts_ns = _instant_ns(window["startTime"])
    if "endTime" in window:
        ends_ns = _instant_ns(window["endTime"])
    else:
        ends_ns = starts_ns + int(window["duration"]["seconds"]) * SECOND
    if future["status"]["procurementStatus"] not in _PROMISED or ends_ns <= time.time_ns():
        return None
    left = int(reserved["totalCount"]) if starts_ns > time.time_ns() else 0
    machine_type = reserved["instanceProperties"]["machineType"]
    return Reservation(name, machine_type, last_part(future["zone"]), left, starts_ns, ends_ns)


def _instant_ns(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp()) * SECOND


def _device(accelerator: str, given_mib: int | None) -> Device:
    """From a name like `nvidia-h100-mega-80gb`. The API does not tell a GPU's memory."""
    model = re.sub(r"^nvidia-(tesla-)?|-mega|-\d+gb$", "", accelerator).replace("-", " ").upper()
    known_mib = 40 * GIB if accelerator == "nvidia-tesla-a100" else known_memory_mib(accelerator)
    if not (memory_mib := known_mib or given_mib):
        raise UnfitType(f"the memory of the GPU {accelerator} is not known. Add gpu_memory.")
    return Device(model, memory_mib)
