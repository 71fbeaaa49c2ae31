"""Finding all the live state of a process, and whatever would make moving it unsafe.

It works on storages, not on tensors. Tied weights and views share one, every type is only bytes
in one, and a tensor is not changed when its storage is emptied and filled again.
"""

import gc
import sys
from collections.abc import Iterator
from itertools import chain, compress, starmap, tee
from typing import Any, NamedTuple

import torch

MAX_LEFT_BEHIND = 2 << 30
"""With a CUDA context, more would not fit in the residue that the scheduler books."""


class Block(NamedTuple):
    storage: Any
    size: int
    tensors: list[Any]


class Inventory(NamedTuple):
    blocks: list[Block]
    obstacle: str

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)


def discover(device_type: str) -> Inventory:
    graph_types = set(_family(torch.cuda.CUDAGraph))
    # A subclass that dispatches by itself, such as DTensor, keeps its data in plain tensors.
    plain = torch.Tensor.__torch_dispatch__
    tensor_types = {kind for kind in _family(torch.Tensor) if kind.__torch_dispatch__ is plain}
    found = _instances(tensor_types | graph_types)
    if any(type(each) in graph_types for each in found):
        return Inventory([], "it has captured CUDA graphs, which hold the addresses of its tensors")
    with torch._C.DisableTorchFunction():
        blocks = _blocks(found, device_type)
    return Inventory(blocks, _out_of_reach(blocks) if device_type == "cuda" else "")


def _family(kind: type) -> Iterator[Any]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _family(child)


def _instances(kinds: set[type]) -> list[Any]:
    """Those that `gc.freeze()` has hidden too. If it has hidden a tensor, it has hidden `torch`.

    The count of frozen objects does not tell: Python 3.12 freezes some by itself. And to freeze
    a program that had not asked would keep its garbage, GPU tensors included, for ever.
    """
    found = _unfrozen(kinds | {type(torch)})
    if any(each is torch for each in found):
        return [each for each in found if type(each) in kinds]
    gc.unfreeze()
    found = _unfrozen(kinds)
    gc.freeze()
    return found


def _unfrozen(kinds: set[type]) -> list[Any]:
    # All of this runs in C. If another thread ran while the list of all objects exists, a tuple
    # that it is still building would have a second owner, and CPython would raise in that thread.
    objects, twins = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(objects, map(kinds.__contains__, map(type, twins))))


def _blocks(tensors: list[Any], device_type: str) -> list[Block]:
    here = [tensor for tensor in tensors if tensor.device.type == device_type]
    # A gradient has no Python object until it is asked for.
    here += [t.grad for t in here if (t.is_leaf or t.retains_grad) and t.grad is not None]
    lent = _lent_to_other_processes()
    blocks: dict[int, Block] = {}
    for tensor in here:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            continue  # Sparse tensors and functorch's wrappers have none of their own.
        shared = storage._cdata in lent or (device_type == "cpu" and storage.is_shared())
        if storage.nbytes() and storage.resizable() and not shared:
            block = blocks.setdefault(storage._cdata, Block(storage, storage.nbytes(), []))
            block.tensors.append(tensor)
    return list(blocks.values())


def _lent_to_other_processes() -> set[int]:
    reductions = sys.modules.get("torch.multiprocessing.reductions")
    return {ref.cdata for ref in list(reductions.shared_cache.values())} if reductions else set()


def _out_of_reach(blocks: list[Block]) -> str:
    for device in {block.storage.device for block in blocks}:
        movable = sum(block.size for block in blocks if block.storage.device == device)
        if (left := torch.cuda.memory_allocated(device) - movable) > MAX_LEFT_BEHIND:
            return (
                f"{left / 2**30:.1f}GiB of its GPU memory is held outside Python. With "
                "DistributedDataParallel, pass gradient_as_bucket_view=True and keep the "
                "gradients with zero_grad(set_to_none=False)"
            )
    return ""
