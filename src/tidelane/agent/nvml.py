"""NVIDIA GPUs, through the driver's management library."""

import os
from typing import Any

import pynvml

from tidelane.agent.devices import host_with
from tidelane.model.errors import TidelaneError
from tidelane.model.hardware import Device, Hardware
from tidelane.model.reports import DeviceLoad


class Nvml:
    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            self._cards = [(str(i), card) for i, card in enumerate(cards) if _is_ours(i, card)]
            self._devices = tuple(_describe(card) for _, card in self._cards)
        except pynvml.NVMLError as error:
            raise TidelaneError(f"NVML: {error}") from None
        if not self._cards:
            raise TidelaneError("NVML lists none that CUDA_VISIBLE_DEVICES allows")

    def hardware(self) -> Hardware:
        return host_with(self._devices)

    def loads(self) -> tuple[DeviceLoad, ...]:
        return tuple(_load(card) for _, card in self._cards)

    def visible_as(self, index: int) -> str:
        return self._cards[index][0]


def _is_ours(index: int, card: Any) -> bool:
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = {str(index), pynvml.nvmlDeviceGetUUID(card)}
    return allowed is None or not names.isdisjoint(allowed.split(","))


def _describe(card: Any) -> Device:
    memory_mib = pynvml.nvmlDeviceGetMemoryInfo(card).total >> 20
    return Device(pynvml.nvmlDeviceGetName(card), memory_mib, pynvml.nvmlDeviceGetUUID(card))


def _load(card: Any) -> DeviceLoad:
    try:
        busy_milli = pynvml.nvmlDeviceGetUtilizationRates(card).gpu * 10
        return DeviceLoad(busy_milli, pynvml.nvmlDeviceGetMemoryInfo(card).used >> 20)
    except pynvml.NVMLError:
        return DeviceLoad()
