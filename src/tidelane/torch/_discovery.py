"""Finding all the live state of a process, and whatever would make moving it unsafe.

It works on storages, not on tensors. Tied weights and views share one, every type is only bytes
in one, and a tensor is not changed when its storage is emptied and filled again.
"""

import gc
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from tidelane.torch import _ddp
from tidelane.torch._exports import exported

_GRAPH_BASES = ("_CUDAGraph", "_acceleratorGraph", "_XPUGraph", "_MTIAGraph")


class Block(NamedTuple):
    storage: Any
    size: int
    tensors: list[Any]

    @property
    def gpu(self) -> int:
        return self.storage.device.index or 0


class Inventory(NamedTuple):
    movable: Sequence[Block] = ()
    exported: Sequence[Block] = ()
    """Another library knows their addresses."""
    foreign: Sequence[Block] = ()
    """Their memory is not PyTorch's to free, or another process uses it too."""
    paged_bytes: int = 0
    """CUDA's managed memory, in which bitsandbytes keeps the state of its paged optimizers."""
    has_graphs: bool = False
    ddp_modules: Sequence[Any] = ()


def size_of(blocks: Sequence[Block]) -> int:
    return sum(block.size for block in blocks)


def discover(device_type: str) -> Inventory:
    # A build without CUDA derives its graph class from a placeholder.
    bases = [torch.cuda.CUDAGraph, *filter(None, map(vars(torch._C).get, _GRAPH_BASES))]
    graph_types = {kind for base in bases for kind in _family(base)}
    ddp_types = set(_family(DistributedDataParallel))
    # A subclass that dispatches by itself, such as DTensor, keeps its data in plain tensors.
    plain = torch.Tensor.__torch_dispatch__
    tensor_types = {kind for kind in _family(torch.Tensor) if kind.__torch_dispatch__ is plain}
    found = _instances(tensor_types | graph_types | ddp_types)
    tensors = [each for each in found if type(each) in tensor_types]
    ddp_modules = [each for each in found if type(each) in ddp_types]
    tensors += chain.from_iterable(map(_ddp.buckets, ddp_modules))
    with torch._C.DisableTorchFunction():
        blocks = _blocks(tensors, device_type)
        paged_bytes = sum(tensor.nbytes for tensor in tensors if vars(tensor).get("is_paged"))
    lent = _lent_to_other_processes()
    foreign = {key: blocks.pop(key) for key in list(blocks) if _is_foreign(blocks[key], lent)}
    known = {key: blocks.pop(key) for key in list(blocks) if blocks[key].storage in exported}
    return Inventory(
        movable=list(blocks.values()),
        exported=list(known.values()),
        foreign=list(foreign.values()),
        paged_bytes=paged_bytes,
        has_graphs=any(type(each) in graph_types for each in found),
        ddp_modules=ddp_modules,
    )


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
    # The list also holds itself, so unless it is cleared no tensor is freed until a collection.
    objects: list[Any] = []
    fill = map(objects.extend, starmap(gc.get_objects, [()]))
    wanted = compress(objects, map(kinds.__contains__, map(type, objects)))
    clear = starmap(objects.clear, [()])
    return list(chain(filter(None, fill), wanted, filter(None, clear)))


def _blocks(tensors: list[Any], device_type: str) -> dict[int, Block]:
    here = [tensor for tensor in tensors if tensor.device.type == device_type]
    # A gradient has no Python object until it is asked for.
    here += [t.grad for t in here if (t.is_leaf or t.retains_grad) and t.grad is not None]
    blocks: dict[int, Block] = {}
    for tensor in here:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            continue  # Sparse tensors and functorch's wrappers have none of their own.
        if storage.nbytes():
            block = blocks.setdefault(storage._cdata, Block(storage, storage.nbytes(), []))
            block.tensors.append(tensor)
    return blocks


def _is_foreign(block: Block, lent: set[int]) -> bool:
    storage = block.storage
    shared = storage._cdata in lent or (storage.device.type == "cpu" and storage.is_shared())
    return shared or not storage.resizable()


def _lent_to_other_processes() -> set[int]:
    reductions = sys.modules.get("torch.multiprocessing.reductions")
    return {ref.cdata for ref in list(reductions.shared_cache.values())} if reductions else set()
