"""Keeping the launch queue short, because SIGSTOP does not stop kernels that are already in it."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

STRETCH_S = 0.002
DEPTH = 2
"""The host stays this many stretches ahead, so the GPU has work while the next is launched."""


class Pacer:
    """Counts a tick after each module, forward and backward, and marks the queue every so many."""

    def __init__(self, mark: Callable[[Any], Any]) -> None:
        self._mark = mark
        self._marks: deque[Any] = deque()
        self._hook: Any = None
        self._device: Any = None
        self._ticks, self._stride = 0, 1

    def stepped(self, wanted: bool, step_s: float) -> None:
        # A mark costs microseconds, which would slow a model that has many small modules.
        if self._ticks and step_s:
            self._stride = max(1, min(int(self._ticks * STRETCH_S / step_s), self._ticks))
        self._ticks = 0
        if wanted and not self._hook:
            # It would blame the program for our hook, which may well fire an extra time.
            warnings.filterwarnings(
                "ignore", r"Using `torch.compile\(module\)` when there are global"
            )
            self._hook = torch.nn.modules.module.register_module_forward_hook(self._after_module)
        elif self._hook and not wanted:
            self._hook.remove()
            self._hook = None
            self._marks.clear()

    def _after_module(self, _module: Any, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, torch.Tensor):
            self._device = first.device
            if first.grad_fn is not None:
                first.grad_fn.register_prehook(partial(self._tick, self._device))
        self._tick(self._device)

    def _tick(self, device: Any, _gradients: Any = None) -> None:
        self._ticks += 1
        if self._ticks % self._stride == 0 and (mark := self._mark(device)):
            self._marks.append(mark)
            if len(self._marks) > DEPTH:
                self._marks.popleft().synchronize()


def mark_on_gpu(device: Any) -> Any:
    """On the GPU that has the work, which a program need not have made the current one."""
    # A forked data loader inherits the hook, and must not touch CUDA.
    on_gpu = device is not None and device.type == "cuda" and torch.cuda.is_initialized()
    if not on_gpu or torch.cuda.is_current_stream_capturing():
        return None
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return event
