"""What the fleet's nodes add up to."""

from collections import Counter
from functools import lru_cache

from tidelane.model.hardware import Device, Hardware
from tidelane.model.records import Node
from tidelane.model.specs.queue import CPU, MEMORY


class ClusterCapacity:
    def __init__(self) -> None:
        self.gpus: Counter[str] = Counter()
        """By model."""
        self.card_mib: dict[str, int] = {}
        """The memory of the largest card of each model that there is."""
        self.version = 0
        """Counts the changes to that."""
        self.resources: Counter[str] = Counter()
        """Named resources, by their names in upper case, as a quota has them."""
        self.gpu_count = self.cpu_milli = self.memory_mib = 0
        self.kinds: Counter[Hardware] = Counter()
        self.labels: dict[str, Counter[str]] = {}
        """For each label, how many nodes have each value."""

    def counts_gpus(self, quota_key: str) -> bool:
        """A key that is not `cpu`, `memory` or a node's named resource is a GPU model."""
        return quota_key not in (CPU, MEMORY) and not self.resources[quota_key]

    def count(self, node: Node, times: int) -> None:
        hardware = node.hardware
        for device in hardware.devices:
            self.gpus[device.model] += times
            if device.memory_mib > self.card_mib.get(device.model, 0):
                self.card_mib[device.model] = device.memory_mib
                self.version += 1
        self.gpu_count += len(hardware.devices) * times
        self.resources.update({name.upper(): count * times for name, count in hardware.resources})
        self.cpu_milli += hardware.cpu_milli * times
        self.memory_mib += hardware.memory_mib * times
        for model in {device.model for device in hardware.devices if not self.gpus[device.model]}:
            del self.card_mib[model]
            self.version += 1
        kind = kind_of(hardware)
        self.kinds[kind] += times
        if not self.kinds[kind]:
            del self.kinds[kind]
        for label, value in hardware.labels:
            values = self.labels.setdefault(label, Counter())
            values[value] += times
            if not values[value]:
                del values[value]


@lru_cache(maxsize=8192)
def kind_of(hardware: Hardware) -> Hardware:
    """What a node could hold, without its labels, links, health and serial numbers."""
    devices = tuple(Device(device.model, device.memory_mib) for device in hardware.devices)
    return Hardware(devices, hardware.cpu_milli, hardware.memory_mib, resources=hardware.resources)
