"""NVIDIA GPUs and MIG slices, through the driver's management library. It only reads."""

import os
import time
from typing import Any, NamedTuple

import pynvml

from tidelane.agent.devices import Memory, Reading, host_with
from tidelane.agent.nvml_health import Health, asked
from tidelane.agent.nvml_links import links_between
from tidelane.model.errors import TidelaneError
from tidelane.model.hardware import Device, Hardware
from tidelane.model.reports import DeviceLoad

ACTIVITY_WINDOW_US = 1_000_000


class _Unit(NamedTuple):
    """What is scheduled as one device: a whole card, or a slice of one."""

    handle: Any
    card: Any
    card_index: int
    uuid: str

    @property
    def is_slice(self) -> bool:
        return self.handle is not self.card


class Nvml:
    measured = True

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
            units = [unit for index in range(count) for unit in _units_of(index)]
            self._units = [unit for unit in units if _is_ours(unit)]
            self._devices = tuple(map(_describe, self._units))
        except pynvml.NVMLError as error:
            raise TidelaneError(f"NVML: {error}") from None
        if not self._units:
            raise TidelaneError("NVML lists none that CUDA_VISIBLE_DEVICES allows")
        sliced = any(unit.is_slice for unit in units)
        # CUDA numbers slices in its own way, and skips cards that are lost or forbidden.
        self._by_uuid = sliced or len(units) < count
        cards = [unit.card for unit in self._units]
        self._links = () if sliced else links_between(cards)
        self._health = Health(cards)

    def hardware(self) -> Hardware:
        return host_with(self._devices, links=self._links)

    def read(self) -> tuple[Reading, ...]:
        faults = self._health.faults()
        return tuple(self._read(index, fault) for index, fault in enumerate(faults))

    def memory(self, index: int) -> Memory | None:
        if index >= len(self._units):
            return None  # Work that was adopted may name a device that has since gone.
        handle = self._units[index].handle
        if (info := _memory_info(handle)) is None:
            return None
        listings = (
            asked(pynvml.nvmlDeviceGetComputeRunningProcesses, handle),
            asked(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle),
        )
        held = {p.pid: (p.usedGpuMemory or 0) >> 20 for found in listings for p in found or ()}
        return Memory(info.free >> 20, info.used >> 20, held)

    def visible_as(self, index: int) -> str:
        unit = self._units[index]
        return unit.uuid if self._by_uuid else str(unit.card_index)

    def _read(self, index: int, fault: str) -> Reading:
        unit, memory = self._units[index], self.memory(index)
        used_mib = memory.used_mib if memory else 0
        if unit.is_slice:
            # The driver measures time and power only for whole cards.
            return Reading(DeviceLoad(used_mib=used_mib), memory, {}, fault)
        rates = asked(pynvml.nvmlDeviceGetUtilizationRates, unit.card)
        load = DeviceLoad(
            busy_milli=rates.gpu * 10 if rates else 0,
            used_mib=used_mib,
            power_mw=asked(pynvml.nvmlDeviceGetPowerUsage, unit.card),
            energy_mj=asked(pynvml.nvmlDeviceGetTotalEnergyConsumption, unit.card),
        )
        since_us = time.time_ns() // 1000 - ACTIVITY_WINDOW_US
        samples = asked(pynvml.nvmlDeviceGetProcessUtilization, unit.card, since_us) or ()
        busy = {s.pid: s.smUtil * 10 for s in sorted(samples, key=lambda s: s.timeStamp) if s.pid}
        return Reading(load, memory, busy, fault)


def _units_of(index: int) -> list[_Unit]:
    # A card that has fallen off the bus gives no handle, and must not take the others with it.
    if (card := asked(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
        return []
    handles = [card]
    mode = asked(pynvml.nvmlDeviceGetMigMode, card)
    if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
        found = (asked(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, i) for i in places)
        handles = [handle for handle in found if handle is not None]
    return [_Unit(handle, card, index, pynvml.nvmlDeviceGetUUID(handle)) for handle in handles]


def _is_ours(unit: _Unit) -> bool:
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return True
    uuids = (unit.uuid, pynvml.nvmlDeviceGetUUID(unit.card))
    return any(
        name == str(unit.card_index) or ("-" in name and any(u.startswith(name) for u in uuids))
        for name in map(str.strip, allowed.split(","))
    )


def _describe(unit: _Unit) -> Device:
    info = _memory_info(unit.handle)
    usable_mib = (info.total - getattr(info, "reserved", 0)) >> 20 if info else 0
    name = pynvml.nvmlDeviceGetName(unit.handle)
    if unit.is_slice and "MIG" not in name:
        name = f"{name} MIG {-(-usable_mib // 1024)}gb"
    return Device(name, usable_mib, unit.uuid, numa=_numa_node(unit.card))


def _memory_info(handle: Any) -> Any:
    """The second version keeps what the driver reserves apart from what processes use."""
    second = asked(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return second or asked(pynvml.nvmlDeviceGetMemoryInfo, handle)


def _numa_node(card: Any) -> int:
    nodes = asked(pynvml.nvmlDeviceGetMemoryAffinity, card, 1, pynvml.NVML_AFFINITY_SCOPE_NODE)
    mask: int = nodes[0] if nodes else 0
    return max((mask & -mask).bit_length() - 1, 0)
