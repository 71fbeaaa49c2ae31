"""A node in Slurm's terms."""

from collections import Counter
from collections.abc import Iterable

from tidelane.core.queries import ClusterState, NodeInfo
from tidelane.model.states import STAGE_RESOURCES
from tidelane.server.node_status import node_status
from tidelane.server.slurm.notation import NULL, host_order, ranges

NODE_STATES = {
    "draining": "drng",
    "drained": "drain",
    "mixed": "mix",
    "allocated": "alloc",
    "idle": "idle",
    "down*": "down*",
}
"""With their short forms, in the order in which `sinfo` lists them."""


class SlurmNode:
    def __init__(self, info: NodeInfo) -> None:
        node, hardware = info.node, info.node.hardware
        held = [a for a in info.allocations.values() if STAGE_RESOURCES[a.stage].now.host]
        self.name, self.address = node.id, node.contact.address
        self.cpus, self.memory_mib = hardware.cpu_milli // 1000, hardware.memory_mib
        self.cpus_booked = min(-((info.now.cpu_milli - hardware.cpu_milli) // 1000), self.cpus)
        self.memory_booked_mib = hardware.memory_mib - info.now.memory_mib
        self.models = [device.model.lower() for device in hardware.devices]
        self.resources = hardware.resources
        computing = (a for a in held if STAGE_RESOURCES[a.stage].now.compute)
        self.gpus_booked = sorted({index for each in computing for index in each.devices})
        self.reason = node_status(node).reason
        self.is_open = not (node.silent or node.closed or node.draining)
        self.use = "idle" if not held else "mixed" if self.cpus_booked < self.cpus else "allocated"
        closed = "down*" if node.silent else "draining" if held else "drained"
        self.state = self.use if self.is_open else closed

    @property
    def gres(self) -> str:
        gpus = [f"gpu:{model}:{count}" for model, count in Counter(self.models).items()]
        return ",".join(gpus + [f"{name}:{count}" for name, count in self.resources]) or NULL

    @property
    def gres_used(self) -> str:
        used = {m: [i for i in self.gpus_booked if self.models[i] == m] for m in self.models}
        parts = (f"gpu:{m}:{len(each)}(IDX:{ranges(each) or 'N/A'})" for m, each in used.items())
        return ",".join(parts) or NULL


def nodes_of(state: ClusterState, names: Iterable[str] | None = None) -> list[SlurmNode]:
    """Every queue can use every node, so each partition has them all."""
    known = state.node_infos.keys() if names is None else state.node_infos.keys() & names
    return [SlurmNode(state.node_infos[name]) for name in sorted(known, key=host_order)]
