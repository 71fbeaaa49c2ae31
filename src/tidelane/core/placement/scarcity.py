"""A surcharge on the last empty nodes of each family, which large requests will need.

Waste is judged node by node, and so cannot see that a node is the last of its kind.
"""

from collections import Counter

from tidelane.core.placement.scoring import NodeKind
from tidelane.core.placement.waste import RequestSize, Waste
from tidelane.core.state.resources import accepts
from tidelane.model.units import WHOLE_GPU

PER_GPU = 150
"""The most that breaking into an empty node costs, in milli-GPUs for each GPU beyond its first."""
SPARE_NODES = 3
"""Kept for requests that have not been seen yet."""
CAUTION = 2
SEARCHES_BETWEEN_LOOKS = 32

Family = tuple[str, int, int]


class Scarcity:
    def __init__(self) -> None:
        self.empty_nodes: Counter[Family] = Counter()
        self.kinds: dict[Family, NodeKind] = {}
        self._pressure: dict[Family, float] = {}
        self._homes: list[tuple[float, list[Family]]] = []
        self._until_look = 0

    def learn(self, waste: Waste) -> None:
        self._homes = [
            (part, [family for family, kind in self.kinds.items() if _holds(kind, ask)])
            for ask, part in waste.demand.items()
            if ask.gpus > 1
        ]
        self._until_look = 0

    def look(self, free_milli: int) -> None:
        """Weigh the large requests expected before the fleet is full against their empty nodes."""
        self._until_look -= 1
        if self._until_look < 0:
            self._until_look, self._pressure = SEARCHES_BETWEEN_LOOKS, {}
            for part, families in self._homes:
                supply = sum(self.empty_nodes[family] * family[1] for family in families)
                pressure = part * free_milli / WHOLE_GPU / max(supply, 1)
                for family in families:
                    self._pressure[family] = self._pressure.get(family, 0) + pressure

    def surcharge(self, family: Family) -> float:
        wanted = SPARE_NODES / self.empty_nodes[family] + CAUTION * self._pressure.get(family, 0)
        return PER_GPU * (family[1] - 1) * min(wanted, 1) ** 2


def _holds(kind: NodeKind, ask: RequestSize) -> bool:
    hardware = kind.hardware
    return (
        ask.gpus <= len(hardware.devices)
        and ask.cpu_milli <= hardware.cpu_milli
        and ask.memory_mib <= hardware.memory_mib
        and accepts(ask.models, kind.model)
    )
