"""A node's accelerators: found through NVML, or emulated."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import psutil

from tidelane.model.amounts import Gpus
from tidelane.model.errors import Refused, TidelaneError
from tidelane.model.hardware import Device, Hardware, known_memory_mib, vendor_of
from tidelane.model.reports import DeviceLoad
from tidelane.model.units import parse_size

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


def find_devices(emulate: str | None, without_gpus: bool) -> Devices:
    if emulate:
        return Declared(_emulated(emulate))
    if without_gpus:
        return Declared()
    from tidelane.agent.nvml import Nvml

    try:
        return Nvml()
    except TidelaneError as error:
        raise TidelaneError(
            f"found no GPU ({error}). To try Tidelane on the CPU add --emulate-gpus H100:8; "
            "for a node without NVIDIA GPUs add --no-gpus."
        ) from None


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


def _emulated(text: str) -> tuple[Device, ...]:
    wanted, _, size = text.partition("@")
    try:
        gpus = Gpus.parse(wanted)
        model = gpus.models[0] if gpus.models else "H100"
        memory_mib = parse_size(size) if size else known_memory_mib(model)
    except ValueError as error:
        raise Refused(f"--emulate-gpus: {error}") from None
    if not memory_mib:
        raise Refused(
            f"--emulate-gpus: the memory of a {model} is not known. Add it, like {wanted}@24GiB."
        )
    return (Device(model, memory_mib, vendor=vendor_of(model)),) * gpus.count
