"""EC2's descriptions as offers and instances."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tidelane.model.fleet import Instance, InstanceState, Offer
from tidelane.model.hardware import Device, Hardware, vendor_of
from tidelane.model.specs.pool_ec2 import Ec2PoolSpec

CLUSTER_TAG, POOL_TAG, NODE_TAG = "tidelane:cluster", "tidelane:pool", "tidelane:node"
SPOT, ON_DEMAND = "spot", "on-demand"

_STATES = {
    "pending": InstanceState.PENDING,
    "running": InstanceState.HELD,
    "terminated": InstanceState.GONE,
}


def offers_of(
    spec: Ec2PoolSpec, region: str, types: Iterable[Mapping[str, Any]]
) -> Iterator[Offer]:
    """Spot on every type comes before on-demand on any."""
    markets = {True: [SPOT], False: [ON_DEMAND], "prefer": [SPOT, ON_DEMAND]}[spec.spot]
    type_infos = list(types)
    for market in markets:
        for info in type_infos:
            labels = {"instance_type": info["InstanceType"], "market": market, "region": region}
            hardware = Hardware(
                tuple(_devices(info)),
                info["VCpuInfo"]["DefaultVCpus"] * 1000,
                info["MemoryInfo"]["SizeInMiB"],
                labels=tuple(sorted(labels.items())),
            )
            price = spec.spot_price if market == SPOT else None
            yield Offer(f"{info['InstanceType']}/{market}", hardware, price)


def node_of(described: Mapping[str, Any]) -> str:
    tags = {tag["Key"]: tag["Value"] for tag in described.get("Tags", ())}
    return str(tags.get(NODE_TAG) or described["InstanceId"])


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


def _devices(info: Mapping[str, Any]) -> Iterator[Device]:
    for gpus in info.get("GpuInfo", {}).get("Gpus", ()):
        model, memory_mib = gpus["Name"].upper(), gpus["MemoryInfo"]["SizeInMiB"]
        vendor = vendor_of(f"{gpus.get('Manufacturer', '')} {model}")
        # A type with a fraction of a GPU has a count of 0, and shows one device.
        yield from [Device(model, memory_mib, vendor=vendor)] * max(gpus["Count"], 1)
