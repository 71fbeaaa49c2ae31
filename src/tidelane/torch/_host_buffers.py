"""Host memory for GPU state, and the moves there and back."""

import ctypes
import mmap
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from tidelane.torch._discovery import Block

ALIGNMENT = 512
STAGE_BYTES = 2 << 30
"""Pinned between two looks at the host's memory, which other processes are pinning too."""
_PORTABLE = 1
"""cudaHostRegisterPortable: pinned for every GPU of the process."""
_RELAXED = 2
"""CU_STREAM_CAPTURE_MODE_RELAXED: this thread's calls do not spoil another's capture of a graph."""


class HostBuffers:
    def __init__(self, grew: Callable[[int], None] = lambda _size: None) -> None:
        self._grew = grew
        self._slabs: list[Any] = []
        self._building = threading.Lock()
        self._parked: list[tuple[Block, Any]] = []

    @property
    def size(self) -> int:
        return sum(slab.nbytes() for slab in self._slabs)

    def build_ahead(self, blocks: Sequence[Block]) -> None:
        """Pinning takes twenty times as long as the copy, so it is done before the need."""
        sizes, device = [block.size for block in blocks], _a_gpu(blocks)
        if device is not None and sum(sizes) > self.size and not self._building.locked():
            threading.Thread(target=self._build_if_room, args=(sizes, device), daemon=True).start()

    def park(self, blocks: Sequence[Block]) -> None:
        with self._building:
            bays = self._bays([block.size for block in blocks], _a_gpu(blocks))
        wait_for(blocks)
        for block, bay in zip(blocks, bays, strict=True):
            bay.copy_(block.storage, non_blocking=True)
        wait_for(blocks)
        self._parked = list(zip(blocks, bays, strict=True))
        for block in blocks:
            block.storage.resize_(0)
        if (gpu := _a_gpu(blocks)) is not None:
            with torch.cuda.device(gpu):
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()

    def fetch(self) -> None:
        """If it fails for want of memory, the copies are still whole."""
        for block, bay in self._parked:
            if not block.storage.nbytes():
                block.storage.resize_(block.size)
            block.storage.copy_(bay, non_blocking=True)
        wait_for([block for block, _ in self._parked])
        self._parked = []

    def settle_here(self) -> None:
        """Point every parked tensor at its copy for good, so it can be saved without a GPU."""
        with torch._C.DisableTorchFunction():
            for block, bay in self._parked:
                for tensor in block.tensors:
                    with torch.inference_mode(tensor.is_inference()):
                        twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
                        twin.set_(bay, tensor.storage_offset(), tensor.size(), tensor.stride())
                        tensor.data = twin
        self._parked = []

    def _build_if_room(self, sizes: list[int], device: Any) -> None:
        with suppress(OSError):
            cuda, mode = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(_RELAXED)
            cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        # In the order of `_bays`, so that each stage leaves the earlier ones' places as they are.
        sizes, staged = sorted(sizes, reverse=True), 0
        with self._building:
            for count, size in enumerate(sizes, 1):
                staged += size
                if staged >= STAGE_BYTES or count == len(sizes):
                    if 2 * (sum(sizes) - self.size) > _available_bytes():
                        return
                    self._bays(sizes[:count], device)
                    staged = 0

    def _bays(self, sizes: Sequence[int], device: Any) -> list[Any]:
        """A place for each size: in the slabs that there are, largest first, then in a new one."""
        used = [0] * (len(self._slabs) + 1)
        limits = [*(slab.nbytes() for slab in self._slabs), float("inf")]
        places = {}
        for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
            slab = next(n for n, limit in enumerate(limits) if used[n] + sizes[index] <= limit)
            places[index] = slab, used[slab]
            used[slab] += -(-sizes[index] // ALIGNMENT) * ALIGNMENT
        if used[-1]:
            self._slabs.append(_slab(used[-1], device))
            self._grew(self.size)
        return [
            self._slabs[slab][start : start + sizes[index]]
            for index, (slab, start) in sorted(places.items())
        ]


def wait_for(blocks: Sequence[Block]) -> None:
    for device in {block.storage.device for block in blocks}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def _a_gpu(blocks: Sequence[Block]) -> Any:
    device = blocks[0].storage.device if blocks else None
    return device if device is not None and device.type == "cuda" else None


def _slab(size: int, gpu: Any) -> Any:
    """PyTorch's own pinned memory is rounded up to a power of two, which could double the need."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Pinned pages are copied at a fork, so each worker of a data loader would get them all.
    pages.madvise(mmap.MADV_DONTFORK)
    slab = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    if gpu is not None:
        _pin(slab, gpu)
    return slab


def _pin(slab: Any, gpu: Any) -> None:
    with torch.cuda.device(gpu):  # Or a thread of ours would open a context on GPU 0.
        if int(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), slab.nbytes(), _PORTABLE)):
            # It still works unpinned. CUDA keeps the error for the next launch, so spend it here.
            with suppress(RuntimeError):
                torch.ones(1, device=gpu)


def _available_bytes() -> int:
    with open("/proc/meminfo") as lines:
        available = next(int(n.split()[1]) << 10 for n in lines if n.startswith("MemAvailable"))
    with suppress(OSError, ValueError), open("/proc/self/cgroup") as groups:
        folder = "/sys/fs/cgroup" + groups.read().rpartition("::")[2].strip()
        with open(f"{folder}/memory.max") as most, open(f"{folder}/memory.current") as now:
            return min(available, int(most.read()) - int(now.read()))
    return available
