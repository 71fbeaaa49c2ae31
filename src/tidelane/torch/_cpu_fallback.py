"""Carrying on without a GPU, for a job that is stopped while offloaded and has yet to save."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tidelane.torch._discovery import Block

_CPU = torch.device("cpu")


def point_at_copies(copies: Iterable[tuple[Block, Any]]) -> None:
    """Make each tensor a CPU tensor for good. Views and tied weights still share their memory."""
    with torch._C.DisableTorchFunction():
        for block, copy in copies:
            for tensor in block.tensors:
                with torch.inference_mode(tensor.is_inference()):
                    twin = torch.empty(0, dtype=tensor.dtype, device=_CPU)
                    twin.set_(copy, tensor.storage_offset(), tensor.size(), tensor.stride())
                    tensor.data = twin


def redirect_to_cpu() -> None:
    """From now on, a tensor that this thread asks to have on a GPU is made on the CPU."""
    # Beneath the program's own modes, one of which may add the default device to a call.
    above = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    for mode in (_OnCpu(), *reversed(above)):
        torch._C._push_on_torch_function_stack(mode)
    if "torch._dynamo" in sys.modules:
        torch.compiler.set_stance("force_eager")  # Compiling for the CPU would outlast the grace.


class _OnCpu(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].cpu()
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _instead_of(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _instead_of(kwargs["device"])
        return func(*args, **kwargs)


def _instead_of(target: Any) -> Any:
    """A device may be given by its index alone, and `Tensor.to` also takes types and tensors."""
    is_device = isinstance(target, (int, str, torch.device))
    return _CPU if is_device and str(target) != "meta" else target
