"""Keeping PyTorch's allocator inside the process's grant, so that the agent need not kill it."""

import os
from collections.abc import Sequence

from tidelane.torch._devices import Cuda

ASSUMED_OVERHEAD = 768 << 20
"""What lies outside the allocator, such as the context and NCCL's buffers, until it is measured."""
WHOLE_CARD = 0.9
"""The grant of a job that asked for all of a card. No other work starts beside it."""
ALLOWANCE = 32 << 20
"""For a barrier or a flag over NCCL after the GPU was given up. It fits in the booked residue."""


class MemoryCap:
    def __init__(self, device: Cuda) -> None:
        self._device = device
        self._grant = int(os.environ.get("TIDELANE_GPU_MEMORY_MIB", 0)) << 20
        self._overheads: dict[int, int] = {}
        self._reserved: dict[int, int] = {}
        self._caps: dict[int, int] = {}
        self._held_mib: Sequence[int] = ()

    def apply(self, gpus: Sequence[int]) -> None:
        for gpu in gpus if self._grant else ():
            total = self._device.total_bytes(gpu)
            overhead = self._overheads.get(gpu, ASSUMED_OVERHEAD)
            cap = max(self._grant - overhead, self._grant // 2)
            if self._grant >= int(total * WHOLE_CARD) >> 20 << 20 and not self._held_on(gpu):
                cap = total
            if cap != self._caps.get(gpu, total):
                self._caps[gpu] = cap
                self._device.cap(gpu, cap)

    def measured(self, held_mib: Sequence[int]) -> None:
        """Takes what the driver says that the job holds on each GPU that it shares."""
        if held_mib == self._held_mib or not self._grant:
            return
        self._held_mib, gpus = held_mib, self._device.in_use()
        for gpu in filter(self._held_on, gpus):
            # The driver was asked a moment ago. Cache that has gone since would count as overhead.
            reserved = self._device.reserved_bytes(gpu)
            if reserved >= self._reserved.get(gpu, 0):
                self._overheads[gpu] = max(self._held_on(gpu) - reserved, ASSUMED_OVERHEAD)
            self._reserved[gpu] = reserved
        self.apply(gpus)
        if any(self._held_on(gpu) > self._grant for gpu in gpus):
            self._device.spare_captures()
            self._device.empty_cache()

    def close(self, gpus: Sequence[int]) -> None:
        """The GPUs are someone else's from now on, so whatever still asks for memory must fail."""
        self._grant = 0
        for gpu in gpus:
            self._device.cap(gpu, self._device.reserved_bytes(gpu) + ALLOWANCE)

    def _held_on(self, gpu: int) -> int:
        return self._held_mib[gpu] << 20 if gpu < len(self._held_mib) else 0
