"""How NVIDIA cards reach each other: the matrix that `nvidia-smi topo -m` prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pynvml

from tidelane.agent.nvml_health import asked
from tidelane.model.hardware import DeviceLink

_SWITCH = "switch"
_OVER_PCIE = {
    pynvml.NVML_TOPOLOGY_INTERNAL: DeviceLink.PCIE_SWITCH,
    pynvml.NVML_TOPOLOGY_SINGLE: DeviceLink.PCIE_SWITCH,
    pynvml.NVML_TOPOLOGY_MULTIPLE: DeviceLink.PCIE_BRIDGES,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: DeviceLink.HOST_BRIDGE,
    pynvml.NVML_TOPOLOGY_NODE: DeviceLink.NUMA_NODE,
}


def links_between(cards: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    addresses = [_address(asked(pynvml.nvmlDeviceGetPciInfo, card)) for card in cards]
    ends = [_far_ends(card) for card in cards]

    def link(a: int, b: int) -> int:
        if a == b:
            return 0
        # Behind a switch no lane names the other card, yet all of them reach it.
        lanes = ends[a][addresses[b]] + min(ends[a][_SWITCH], ends[b][_SWITCH])
        if lanes:
            return DeviceLink.NVLINK + lanes - 1
        level = asked(pynvml.nvmlDeviceGetTopologyCommonAncestor, cards[a], cards[b])
        return int(_OVER_PCIE.get(level, DeviceLink.SYSTEM))

    places = range(len(cards))
    return tuple(tuple(link(min(a, b), max(a, b)) for b in places) for a in places)


def _far_ends(card: Any) -> Counter[object]:
    """How many of a card's live NVLinks lead to each address, or to a switch."""
    ends: Counter[object] = Counter()
    for lane in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if asked(pynvml.nvmlDeviceGetNvLinkState, card, lane):
            kind = asked(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, card, lane)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                ends[_SWITCH] += 1
            elif far := asked(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, card, lane):
                ends[_address(far)] += 1
    return ends


def _address(pci: Any) -> tuple[int, int, int] | None:
    return (pci.domain, pci.bus, pci.device) if pci else None
