"""DistributedDataParallel's gradient buckets, which only its reducer in C++ holds."""

from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


class _Originals(TorchDispatchMode):  # type: ignore[misc]
    """Answers `zeros_like` with its argument."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or its first use would import the compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if op is torch.ops.aten.zeros_like.default else op(*args, **kwargs or {})


def buckets(ddp: Any) -> list[Any]:
    """The reducer shows them only to a communication hook, of which a program can have just one.

    But it will make zeros like each of them, and that call passes through the dispatcher.
    """
    if not (reducer := vars(ddp).get("reducer")):
        return []
    with _Originals():
        return [bucket.buffer() for bucket in reducer._get_zeros_like_grad_buckets()]


def rebuild_on_host(ddp: Any) -> None:
    """Give it a new reducer, as unpickling does, for parameters that are now on the CPU."""
    if vars(ddp).get("reducer") and ddp.process_group is dist.group.WORLD:
        cpu = {"device": torch.device("cpu"), "device_type": "cpu"}
        ddp.__setstate__(ddp.__getstate__() | cpu | {"device_ids": None, "output_device": None})
