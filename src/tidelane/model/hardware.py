"""What a node is made of, as its agent finds it."""

import re
from enum import IntEnum

from msgspec import Struct

from tidelane.model.units import GIB

Pairs = tuple[tuple[str, str], ...]
Counts = tuple[tuple[str, int], ...]
Matrix = tuple[tuple[int, ...], ...]

PASSTHROUGH = "-VFIO"
"""Ends the model's name of a GPU that only a virtual machine can use."""

_MEMORY_GIB = {
    "3090": 24, "4090": 24, "5090": 32, "910B": 64, "A10": 24, "A100": 80, "A10G": 24, "A16": 16,
    "A2": 16, "A30": 24, "A40": 48, "A4000": 16, "A5000": 24, "A6000": 48, "A800": 80, "B200": 180,
    "B300": 268, "GB200": 185, "GB300": 277, "GH200": 96, "GH200 144G": 144, "GH200 120GB": 96,
    "GH200 480GB": 96, "H100": 80, "H100 NVL": 94, "H20": 96, "H20 3E": 141, "H200": 141,
    "H800": 80, "L20": 48, "L4": 24, "L40": 48, "L40S": 48, "MI210": 64, "MI250": 128,
    "MI250X": 128, "MI300A": 128, "MI300X": 192, "MI325X": 256, "MI350X": 288, "MI355X": 288,
    "P100": 16, "RTX 6000 ADA": 48, "RTX PRO 6000": 96, "T4": 16, "V100": 32,
}  # fmt: skip
"""By the words of a model's name. The size in a GH200's name is that of its CPU's memory."""


class DeviceLink(IntEnum):
    """How two devices reach each other, worst first. n bonded NVLinks are `NVLINK + n - 1`."""

    SYSTEM = 0
    NUMA_NODE = 1
    HOST_BRIDGE = 2
    PCIE_BRIDGES = 3
    PCIE_SWITCH = 4
    NVLINK = 5


class Device(Struct, frozen=True, omit_defaults=True):
    """A GPU, a MIG slice or another accelerator. Allocations name it by its place in the node."""

    model: str
    memory_mib: int
    uuid: str = ""
    vendor: str = "nvidia"
    numa: int = 0
    foreign_mib: int = 0
    """Memory held by processes that Tidelane did not start."""
    fault: str = ""
    """Why it takes no work; empty while it is healthy."""
    withheld: str = ""
    """Why it is not Tidelane's to use, as when Kubernetes has given it to another pod."""
    kubelet_id: str = ""
    """What the device plug-in of a Kubernetes node calls it."""
    holders: tuple[str, ...] = ()
    """The holder pods that keep it for Tidelane there."""

    @property
    def usable(self) -> bool:
        return not (self.fault or self.withheld)

    @property
    def passthrough(self) -> bool:
        return self.model.endswith(PASSTHROUGH)


class Hardware(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    devices: tuple[Device, ...] = ()
    cpu_milli: int = 0
    memory_mib: int = 0
    links: Matrix = ()
    """A `DeviceLink` for each pair of devices; empty when unknown."""
    resources: Counts = ()
    labels: Pairs = ()
    emulated: bool = False
    cache_mib: int = 0
    """The room for copies of data sets. A node that has none fetches nothing."""
    moves_no_data: bool = False
    """Its agent neither fetches data nor carries checkpoints: it runs pods, or is too old."""


def model_words(model: str) -> frozenset[str]:
    """The names that a device answers to: `NVIDIA H100 80GB HBM3` is also an `H100`."""
    name = model.upper()
    words = set(re.split(r"[\s_-]+", name))
    # A slice is not the card that it is cut from, so it answers only to MIG and its profile.
    if "MIG" in words:
        words = {"MIG", name.split()[-1]}
    return frozenset({name, re.sub(r"^NVIDIA[\s_-]+", "", name), *words})


def known_memory_mib(model: str) -> int | None:
    """The size that the name states, or else that of the most exact entry that it fits."""
    words = model_words(model)
    fitting = (name for name in _MEMORY_GIB if words.issuperset(name.split()))
    known = max(fitting, key=lambda name: len(name.split()), default="")
    if (stated := re.search(r"(\d+)GB\b", model.upper())) and stated[0] not in known:
        return int(stated[1]) * GIB
    return _MEMORY_GIB[known] * GIB if known else None


def vendor_of(model: str) -> str:
    name = model.upper()
    if re.search(r"\bMI\d|AMD|RADEON", name):
        return "amd"
    return "ascend" if re.search(r"ASCEND|\b[39]10[A-P]?\d?\b", name) else "nvidia"
