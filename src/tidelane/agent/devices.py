"""A node's accelerators as the agent reads them, whoever made them."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import psutil

from tidelane.model.hardware import Device, Hardware
from tidelane.model.reports import DeviceLoad

_VISIBILITY = {
    "nvidia": "CUDA_VISIBLE_DEVICES",
    "amd": "ROCR_VISIBLE_DEVICES",
    "ascend": "ASCEND_RT_VISIBLE_DEVICES",
}


class Memory(NamedTuple):
    free_mib: int
    used_mib: int
    held_mib: dict[int, int]
    """By process id, as the host numbers them."""

    def held_by(self, pids: Iterable[int]) -> int:
        return sum(self.held_mib.get(pid, 0) for pid in pids)


class Reading(NamedTuple):
    load: DeviceLoad
    memory: Memory | None
    busy_milli: dict[int, int]
    """By process id."""
    fault: str = ""


class Devices(Protocol):
    measured: bool

    def hardware(self) -> Hardware: ...

    def read(self) -> tuple[Reading, ...]:
        """One for each device, or none. It may block."""

    def memory(self, index: int) -> Memory | None: ...

    def visible_as(self, index: int) -> str:
        """What a process calls the device in its visibility variable."""


class Declared:
    """Devices that nothing measures: emulated ones, or none until a node spec declares some."""

    measured = False

    def __init__(self, devices: tuple[Device, ...] = ()) -> None:
        self._devices = devices

    def hardware(self) -> Hardware:
        return host_with(self._devices, emulated=bool(self._devices))

    def read(self) -> tuple[Reading, ...]:
        return ()

    def memory(self, index: int) -> None:
        return None

    def visible_as(self, index: int) -> str:
        return str(index)


def host_with(
    devices: tuple[Device, ...], emulated: bool = False, links: tuple[tuple[int, ...], ...] = ()
) -> Hardware:
    cpu_milli, memory_mib = len(os.sched_getaffinity(0)) * 1000, psutil.virtual_memory().total >> 20
    return Hardware(devices, cpu_milli, memory_mib, links, emulated=emulated)


def visibility(devices: Devices, hardware: Hardware, indexes: Sequence[int]) -> dict[str, str]:
    """Every vendor's variable is set, so that a job without devices sees none."""
    env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    vendors = {device.vendor for device in hardware.devices}
    for vendor in sorted({"nvidia", *vendors}):
        own = [index for index in indexes if hardware.devices[index].vendor == vendor]
        env[_VISIBILITY[vendor]] = ",".join(map(devices.visible_as, own))
    if vendors == {"amd"}:
        # HIP obeys NVIDIA's variable too, within what its own leaves. Empty would hide them all.
        env[_VISIBILITY["nvidia"]] = ",".join(map(str, range(len(indexes))))
    return env
