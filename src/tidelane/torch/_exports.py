"""Which storages have had their address handed to another library, such as CuPy, JAX or Warp.

PyTorch keeps no record of that, and nothing tells when the other library has let go. So a storage
counts as exported for as long as it lives.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
import torch.utils.dlpack

exported: WeakSet[Any] = WeakSet()


@cache
def watch() -> None:
    # `Tensor.__dlpack__` calls the first two, and the others are public names for the first.
    for module, name in (
        (torch._C, "_to_dlpack"),
        (torch._C, "_to_dlpack_versioned"),
        (torch, "to_dlpack"),
        (torch.utils.dlpack, "to_dlpack"),
    ):
        if export := getattr(module, name, None):  # Older releases lack some.
            setattr(module, name, _recording(export))
    name = "__cuda_array_interface__"
    setattr(torch.Tensor, name, property(_recording(vars(torch.Tensor)[name].fget)))


def _recording(export: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(export)
    def record(data: Any, *args: Any, **kwargs: Any) -> Any:
        result = export(data, *args, **kwargs)
        if not kwargs.get("copy"):
            exported.add(data.untyped_storage())
        return result

    return record
