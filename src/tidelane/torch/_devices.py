"""What an offload needs of a GPU, and the same from the CPU's memory where GPUs are emulated."""

import ctypes
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch

POISON = 0xFF
"""In every byte, it is NaN in each floating-point type and -1 in each integer."""
_PORTABLE = 1
"""cudaHostRegisterPortable: pinned for every GPU of the process."""
_RELAXED = 2
"""CU_STREAM_CAPTURE_MODE_RELAXED: this thread's calls do not spoil another's capture of a graph."""


class Cuda:
    type = "cuda"

    def __init__(self) -> None:
        self._for_good = ExitStack()

    def in_use(self) -> list[int]:
        """Not the current one: a rank that never chose one would open a context on GPU 0."""
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return [gpu for gpu in range(count) if self.reserved_bytes(gpu)]

    def allocated_bytes(self, gpu: int) -> int:
        return self._statistic(gpu, "allocated_bytes")

    def reserved_bytes(self, gpu: int) -> int:
        return self._statistic(gpu, "reserved_bytes")

    def free_bytes(self, gpu: int) -> int:
        return int(torch.cuda.mem_get_info(gpu)[0])

    def total_bytes(self, gpu: int) -> int:
        return int(torch.cuda.get_device_properties(gpu).total_memory)

    def allocator(self) -> str:
        """PyTorch's name for it, or that of the setting which makes it bypass `cudaMalloc`."""
        names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
        settings = "".join(os.environ.get(name, "") for name in names).replace(" ", "")
        backend = str(torch.cuda.get_allocator_backend())
        expandable = backend == "native" and "expandable_segments:True" in settings
        return "expandable_segments" if expandable else backend

    def cap(self, gpu: int, size: int) -> None:
        """Past it, PyTorch raises its usual out-of-memory error. A pluggable allocator has none."""
        fraction = min(size / self.total_bytes(gpu), 1.0)
        # The call makes that GPU the current one, and leaves it so.
        with torch.cuda.device(gpu), suppress(RuntimeError):
            torch.cuda.set_per_process_memory_fraction(fraction, gpu)

    def synchronize(self) -> None:
        for gpu in self.in_use():
            torch.cuda.synchronize(gpu)

    def empty_cache(self, workspaces: bool = False) -> None:
        """A captured graph holds the address of cuBLAS's workspace, so those go only if asked."""
        for gpu in self.in_use()[:1]:
            with torch.cuda.device(gpu):
                if workspaces:
                    torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()

    def avoid_segments(self, gpu: int) -> None:
        """From now on this thread's tensors get new segments, and the old ones are not freed."""
        with torch.cuda.device(gpu):
            self._for_good.enter_context(torch.cuda.use_mem_pool(torch.cuda.MemPool(), gpu))

    def free(self, storage: Any) -> None:
        storage.resize_(0)

    def allocate(self, storage: Any, size: int) -> None:
        storage.resize_(size)

    def pin(self, address: int, size: int) -> None:
        for gpu in self.in_use()[:1]:
            with torch.cuda.device(gpu):  # Or a thread of ours would open a context on GPU 0.
                if int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
                    # It works unpinned. CUDA keeps the error for the next launch, so spend it.
                    with suppress(RuntimeError):
                        torch.ones(1, device=torch.device("cuda", gpu))

    def spare_captures(self) -> None:
        """Call it first in a thread that uses CUDA beside the program."""
        with suppress(OSError):
            driver, mode = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(_RELAXED)
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def _statistic(self, gpu: int, name: str) -> int:
        try:
            return int(torch.cuda.memory_stats_as_nested_dict(gpu)[name]["all"]["current"])
        except (RuntimeError, KeyError):
            return 0  # A pluggable allocator keeps none.


class Emulated(Cuda):
    """The CPU's tensors stand in for one GPU's, and are no more forgiving than those.

    Freed memory is poisoned, and comes back at another address. What the C heap has grown by
    stands in for the allocator's count, so memory that only C++ holds is seen here too.
    """

    type = "cpu"

    def __init__(self) -> None:
        self._heap_at_start = _heap_bytes()
        self._freed_at: dict[int, int] = {}

    def in_use(self) -> list[int]:
        return [0]

    def allocated_bytes(self, gpu: int) -> int:
        return max(_heap_bytes() - self._heap_at_start, 0)

    def reserved_bytes(self, gpu: int) -> int:
        return self.allocated_bytes(gpu)

    def total_bytes(self, gpu: int) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def free_bytes(self, gpu: int) -> int:
        return self.total_bytes(gpu)

    def allocator(self) -> str:
        return "native"

    def free(self, storage: Any) -> None:
        self._freed_at[storage._cdata] = storage.data_ptr()
        poison([storage])
        storage.resize_(0)

    def allocate(self, storage: Any, size: int) -> None:
        storage.resize_(size)
        if storage.data_ptr() == self._freed_at.pop(storage._cdata, None):
            storage.resize_(size)  # It takes the new memory before it frees the old.

    def cap(self, gpu: int, size: int) -> None: ...

    def synchronize(self) -> None: ...

    def empty_cache(self, workspaces: bool = False) -> None: ...

    def avoid_segments(self, gpu: int) -> None: ...

    def pin(self, address: int, size: int) -> None: ...

    def spare_captures(self) -> None: ...


def poison(storages: Iterable[Any]) -> None:
    for storage in storages:
        ctypes.memset(storage.data_ptr(), POISON, storage.nbytes())


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena", "ordblks", "smblks", "hblks", "hblkhd",
            "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
        )
    )  # fmt: skip


def _heap_bytes() -> int:
    """0 where the C library is not glibc 2.33 or later."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    return int(heap.uordblks + heap.hblkhd)
