"""Pinned host memory for GPU state, and the copies there and back."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from tidelane.torch._devices import Cuda

ALIGNMENT = 512
STAGE_BYTES = 2 << 30
"""Pinned between two looks at the host's memory, which other processes are pinning too."""
PIECE_BYTES = 64 << 20
"""Pinned in one call, during which the driver lets no thread of the process launch a kernel."""


class Buffer(NamedTuple):
    slab: Any
    start: int
    size: int

    @property
    def storage(self) -> Any:
        return self.slab[self.start : self.start + self.size]

    def read_from(self, storage: Any) -> None:
        for own, other in self._pieces(storage):
            own.copy_(other, non_blocking=True)

    def write_to(self, storage: Any) -> None:
        for own, other in self._pieces(storage):
            other.copy_(own, non_blocking=True)

    def _pieces(self, storage: Any) -> Iterator[tuple[Any, Any]]:
        """CUDA refuses a copy that spans two pinned ranges."""
        start, end = self.start, self.start + self.size
        while start < end:
            stop = min(end, (start // PIECE_BYTES + 1) * PIECE_BYTES)
            yield self.slab[start:stop], storage[start - self.start : stop - self.start]
            start = stop


class HostBuffers:
    def __init__(self, device: Cuda, grew: Callable[[int], None] = lambda _size: None) -> None:
        self._device, self._grew = device, grew
        self._slabs: list[Any] = []
        self._growing = threading.Lock()

    @property
    def size(self) -> int:
        return sum(slab.nbytes() for slab in self._slabs)

    def pin_ahead(self, sizes: Sequence[int]) -> None:
        """Pinning takes twenty times as long as the copy, so it is done before the need."""
        if sum(sizes) > self.size and not self._growing.locked():
            threading.Thread(target=self._pin_if_room, args=(sizes,), daemon=True).start()

    def take(self, sizes: Sequence[int]) -> list[Buffer]:
        """A buffer for each size. They overlap those of the last call."""
        with self._growing:
            return self._place(sizes)

    def _pin_if_room(self, sizes: Sequence[int]) -> None:
        self._device.spare_captures()
        # In the order of `_place`, so that each stage leaves the earlier ones' places as they are.
        sizes, staged = sorted(sizes, reverse=True), 0
        with self._growing:
            for count, size in enumerate(sizes, 1):
                staged += size
                if staged >= STAGE_BYTES or count == len(sizes):
                    if not host_has_room(sum(sizes) - self.size):
                        return
                    self._place(sizes[:count])
                    staged = 0

    def _place(self, sizes: Sequence[int]) -> list[Buffer]:
        """In the slabs that there are, largest first, and then in a new one."""
        used = [0] * (len(self._slabs) + 1)
        limits = [*(slab.nbytes() for slab in self._slabs), float("inf")]
        places = {}
        for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
            slab = next(n for n, limit in enumerate(limits) if used[n] + sizes[index] <= limit)
            places[index] = slab, used[slab]
            used[slab] += -(-sizes[index] // ALIGNMENT) * ALIGNMENT
        if used[-1]:
            self._slabs.append(self._new_slab(used[-1]))
            self._grew(self.size)
        return [
            Buffer(self._slabs[slab], start, sizes[index])
            for index, (slab, start) in sorted(places.items())
        ]

    def _new_slab(self, size: int) -> Any:
        """PyTorch's own pinned memory is rounded up to a power of two, which can double it."""
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Pinned pages are copied at a fork, so each worker of a data loader would get them all.
        pages.madvise(mmap.MADV_DONTFORK)
        with suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        slab = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        for start in range(0, size, PIECE_BYTES):
            address, length = slab.data_ptr() + start, min(PIECE_BYTES, size - start)
            ctypes.memset(address, 0, length)  # The page faults come outside the driver's lock.
            self._device.pin(address, length)
        return slab


def host_has_room(size: int) -> bool:
    return 2 * size <= _available_bytes()


def _available_bytes() -> int:
    with open("/proc/meminfo") as lines:
        available = next(int(n.split()[1]) << 10 for n in lines if n.startswith("MemAvailable"))
    with suppress(OSError, ValueError), open("/proc/self/cgroup") as groups:
        folder = "/sys/fs/cgroup" + groups.read().rpartition("::")[2].strip()
        with open(f"{folder}/memory.max") as most, open(f"{folder}/memory.current") as now:
            return min(available, int(most.read()) - int(now.read()))
    return available
