"""The ways in which a process empties its GPUs: `offload: torch` and `offload: vmm`."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, Protocol

import torch

from tidelane.torch import _memory_saver_library
from tidelane.torch._devices import Cuda, Emulated, poison
from tidelane.torch._discovery import Block, Inventory, size_of
from tidelane.torch._host_buffers import Buffer, HostBuffers, host_has_room

MAX_LEFT_BEHIND = 2 << 30
"""With a CUDA context, more would not fit in the residue that the scheduler books."""
MAX_UNPINNED = 1 << 30
"""torch_memory_saver pins during an offload, and this much adds about half a second to one."""
_TRY_VMM = 'Try "offload: vmm", which keeps addresses'


class Method(Protocol):
    def obstacle(self, found: Inventory) -> str: ...

    def state_bytes(self, found: Inventory) -> int: ...

    def prepare(self, found: Inventory, idle: bool) -> None:
        """Pin host memory before the need. It is `idle` if nothing uses the process's tensors."""

    def offload(self, found: Inventory) -> None:
        """If it raises, the state is still on the GPU."""

    def restore(self) -> None:
        """If it fails for want of memory, the copies are still whole."""

    def copies(self, found: Inventory) -> list[tuple[Block, Any]]:
        """Each block of the last offload, with its bytes on the host. No restore may follow."""


def choose(device: Cuda, pinned: Callable[[int], None]) -> Method:
    if os.environ.get("TIDELANE_OFFLOAD") != "vmm":
        return Reallocation(device, pinned)
    if isinstance(device, Emulated):
        return EmulatedMemorySaver(device, pinned)
    return MemorySaver(device, pinned)


class Reallocation:
    """Frees each storage, and later fills a new one at another address."""

    def __init__(self, device: Cuda, pinned: Callable[[int], None]) -> None:
        self._device, self._buffers = device, HostBuffers(device, pinned)
        self._moved: list[tuple[Block, Buffer]] = []

    def obstacle(self, found: Inventory) -> str:
        if found.has_graphs:
            return (
                f"it has captured CUDA graphs, which hold the addresses of its tensors. {_TRY_VMM}"
            )
        if self._device.allocator() == "pluggable":
            return "it uses a pluggable allocator, which may keep the memory that PyTorch frees"
        for gpu in self._device.in_use():
            movable = size_of([block for block in found.movable if block.gpu == gpu])
            exported = size_of([block for block in found.exported if block.gpu == gpu])
            left = self._device.allocated_bytes(gpu) - movable
            if left > MAX_LEFT_BEHIND:
                where = (
                    "exported through DLPack or __cuda_array_interface__"
                    if 2 * exported > left
                    else "held outside Python"
                )
                return f"{_gib(left)} of its GPU memory is {where}. {_TRY_VMM}"
        return _paged_obstacle(found)

    def state_bytes(self, found: Inventory) -> int:
        return size_of(self._blocks(found))

    def prepare(self, found: Inventory, idle: bool) -> None:
        self._buffers.pin_ahead([block.size for block in self._blocks(found)])

    def offload(self, found: Inventory) -> None:
        self._copy_out(self._blocks(found))
        for block in found.movable:
            self._device.free(block.storage)
        self._device.empty_cache(workspaces=True)
        # One stray block keeps its whole segment, which no count beforehand can tell.
        left = max(map(self._device.reserved_bytes, self._device.in_use()), default=0)
        if left > MAX_LEFT_BEHIND:
            self.restore()
            raise RuntimeError(
                f"blocks that cannot move keep {_gib(left)} of its GPU memory reserved. "
                "Set PYTORCH_ALLOC_CONF=expandable_segments:True"
            )

    def restore(self) -> None:
        for block, buffer in self._moved:
            if not block.storage.nbytes():
                self._device.allocate(block.storage, block.size)
            buffer.write_to(block.storage)
        self._device.synchronize()
        self._moved = []

    def copies(self, found: Inventory) -> list[tuple[Block, Any]]:
        return [(block, buffer.storage) for block, buffer in self._moved]

    def _blocks(self, found: Inventory) -> Sequence[Block]:
        return found.movable

    def _copy_out(self, blocks: Sequence[Block]) -> None:
        moved = list(zip(blocks, self._buffers.take([b.size for b in blocks]), strict=True))
        self._device.synchronize()
        for block, buffer in moved:
            buffer.read_from(block.storage)
        self._device.synchronize()
        self._moved = moved


class MemorySaver:
    """Has torch_memory_saver unmap the pages behind PyTorch's segments, and map new ones there."""

    def __init__(self, device: Cuda, pinned: Callable[[int], None]) -> None:
        self._device, self._pinned = device, pinned
        self._library = _memory_saver_library.library
        self._unmapped: dict[int, int] = {}
        """Bytes, by GPU."""
        self._pinned_bytes = self._live_bytes_then = 0

    def obstacle(self, found: Inventory) -> str:
        if not self._library:
            return _memory_saver_library.obstacle
        if (allocator := self._device.allocator()) != "native":
            return (
                f"torch_memory_saver needs PyTorch's default allocator, and it uses {allocator}. "
                'Do without that, or use "offload: torch"'
            )
        return _paged_obstacle(found)

    def state_bytes(self, found: Inventory) -> int:
        """Whole segments are copied. How much of the cache lies in those shows at an offload."""
        return self._live_bytes() + max(self._pinned_bytes - self._live_bytes_then, 0)

    def prepare(self, found: Inventory, idle: bool) -> None:
        """The library pins only when it offloads, so offload once while nobody is waiting."""
        unpinned = self.state_bytes(found) - self._pinned_bytes
        if idle and unpinned > MAX_UNPINNED and host_has_room(unpinned):
            self._call_on_segments(self._library.tms_pause, self._library.tms_resume)
            self._device.synchronize()

    def offload(self, found: Inventory) -> None:
        self._unmapped = self._call_on_segments(self._library.tms_pause)

    def restore(self) -> None:
        # The library would end the process, and the only copy of its state with it.
        for gpu, size in self._unmapped.items():
            if (free := self._device.free_bytes(gpu)) < size:
                raise MemoryError(f"its GPU has {_gib(free)} free, and it needs {_gib(size)}")
        self._library.tms_resume(None)
        self._device.synchronize()
        self._unmapped = {}

    def copies(self, found: Inventory) -> list[tuple[Block, Any]]:
        # Or a barrier's tensor would be put in the free space of a segment that has no pages.
        for gpu in self._unmapped:
            self._device.avoid_segments(gpu)
        return [(block, self._backup(block)) for block in (*found.movable, *found.exported)]

    def _call_on_segments(self, *functions: Any) -> dict[int, int]:
        """Returns the bytes that they have moved, by GPU."""
        self._device.synchronize()
        self._device.empty_cache()
        sizes = {gpu: self._device.reserved_bytes(gpu) for gpu in self._device.in_use()}
        # This runs in C, so no signal handler comes between two calls and finds the pages gone.
        list(map(methodcaller("__call__", None), functions))
        self._pinned_bytes, self._live_bytes_then = sum(sizes.values()), self._live_bytes()
        self._pinned(self._pinned_bytes)
        return sizes

    def _backup(self, block: Block) -> Any:
        address = self._library.tms_get_cpu_backup_pointer(block.storage.data_ptr(), block.size)
        pages = (ctypes.c_byte * block.size).from_address(address)
        return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()

    def _live_bytes(self) -> int:
        return sum(map(self._device.allocated_bytes, self._device.in_use()))


class EmulatedMemorySaver(Reallocation):
    """Rehearses `offload: vmm`: each storage keeps its address, and is poison while offloaded."""

    _announced = False

    def obstacle(self, found: Inventory) -> str:
        return _paged_obstacle(found)

    def prepare(self, found: Inventory, idle: bool) -> None:
        if not self._announced:
            self._announced = True
            message = "tidelane: GPUs are emulated, so vmm is rehearsed without torch_memory_saver."
            print(message, file=sys.stderr, flush=True)
        super().prepare(found, idle)

    def offload(self, found: Inventory) -> None:
        self._copy_out(self._blocks(found))
        poison(block.storage for block in self._blocks(found))

    def _blocks(self, found: Inventory) -> Sequence[Block]:
        return (*found.movable, *found.exported)


def _paged_obstacle(found: Inventory) -> str:
    if found.paged_bytes <= MAX_LEFT_BEHIND:
        return ""
    return (
        f"{_gib(found.paged_bytes)} of its optimizer's state is paged memory of bitsandbytes, "
        "which cannot be moved. Use an optimizer that is not paged"
    )


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}GiB"
