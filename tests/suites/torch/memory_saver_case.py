"""Drives `offload: vmm` over the real torch_memory_saver, in the folder that its test has built."""

import ctypes
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tidelane.torch import _memory_saver_library

SIZE = 4 << 20


def main():
    _memory_saver_library.load("torch_with_cuda")
    assert not _memory_saver_library.obstacle, _memory_saver_library.obstacle

    import torch

    from tidelane.torch import _cpu_fallback, _methods
    from tidelane.torch._devices import Emulated
    from tidelane.torch._discovery import Block, Inventory

    # Globally, as PyTorch loads its runtime, and then the library that calls it.
    ctypes.CDLL("libcudart.so.13", ctypes.RTLD_GLOBAL)
    cuda, allocator = ctypes.CDLL("libcudart.so.13"), ctypes.CDLL("./liballocator.so")
    allocator.segment.restype = ctypes.c_void_p

    class Card(Emulated):
        room, avoided = SIZE, ()

        def allocated_bytes(self, gpu):
            return SIZE

        def free_bytes(self, gpu):
            return self.room

        def avoid_segments(self, gpu):
            self.avoided += (gpu,)

    with ThreadPoolExecutor() as autograd:
        address = autograd.submit(allocator.segment, SIZE).result()
    weights = torch.frombuffer((ctypes.c_byte * SIZE).from_address(address), dtype=torch.float32)
    expected = weights.normal_().clone()
    found = Inventory([Block(weights.untyped_storage(), SIZE, [weights])])
    card, pinned, facts = Card(), [], {}
    method = _methods.MemorySaver(card, pinned.append)
    assert not method.obstacle(found)

    _methods.MAX_UNPINNED = 0
    seen = set()
    signal.signal(signal.SIGALRM, lambda *_: seen.add(cuda.mapped_bytes()))
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    method.prepare(found, idle=True)
    signal.setitimer(signal.ITIMER_REAL, 0)
    facts["handler_met_unmapped_pages"] = 0 in seen
    facts["pinnings_ahead"] = cuda.pinnings()
    method.offload(found)
    facts["mapped_offloaded"] = cuda.mapped_bytes()
    method.restore()
    facts["mapped_restored"] = cuda.mapped_bytes()
    facts["same_restored"] = torch.equal(weights, expected)

    weights += 1
    method.offload(found)
    card.room = 0
    with suppress(MemoryError):
        method.restore()
    facts["mapped_without_room"] = cuda.mapped_bytes()
    _cpu_fallback.point_at_copies(method.copies(found))
    facts["avoided"] = card.avoided
    facts["same_on_cpu"] = torch.equal(weights, expected + 1)
    print(json.dumps(facts | {"pinnings": cuda.pinnings(), "pinned": pinned[-1]}))


if __name__ == "__main__":
    main()
