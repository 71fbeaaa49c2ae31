"""What the fleet's nodes add up to."""

from collections import Counter

from tidelane.model.hardware import Device, Hardware
from tidelane.model.records import Node


class ClusterCapacity:
    def __init__(self) -> None:
        self.gpus: Counter[str] = Counter()
        """By model."""
        self.cpu_milli = self.memory_mib = 0
        self.kinds: Counter[Hardware] = Counter()
        self.labels: dict[str, Counter[str]] = {}
        """For each label, how many nodes have each value."""

    def count(self, node: Node, times: int) -> None:
        hardware = node.hardware
        for device in hardware.devices:
            self.gpus[device.model] += times
        self.cpu_milli += hardware.cpu_milli * times
        self.memory_mib += hardware.memory_mib * times
        kind = kind_of(hardware)
        self.kinds[kind] += times
        if not self.kinds[kind]:
            del self.kinds[kind]
        for label, value in hardware.labels:
            values = self.labels.setdefault(label, Counter())
            values[value] += times
            if not values[value]:
                del values[value]


def kind_of(hardware: Hardware) -> Hardware:
    """What a node could hold, without its labels, links, health and serial numbers."""
    devices = tuple(Device(device.model, device.memory_mib) for device in hardware.devices)
    return Hardware(devices, hardware.cpu_milli, hardware.memory_mib, resources=hardware.resources)
