"""Keeping the launch queue short, because SIGSTOP does not stop kernels that are already in it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

STRETCH_S = 0.002
DEPTH = 2
"""The host stays this many stretches ahead, so the GPU has work while the next is launched."""


class Pacer:
    """Counts a tick after each module, forward and backward, and marks the queue every so many."""

    def __init__(self, mark: Callable[[], Any]) -> None:
        self._mark = mark
        self._marks: deque[Any] = deque()
        self._hook: Any = None
        self._ticks, self._stride = 0, 1

    def stepped(self, wanted: bool, step_s: float) -> None:
        # A mark costs microseconds, which would slow a model that has many small modules.
        if self._ticks and step_s:
            self._stride = max(1, min(int(self._ticks * STRETCH_S / step_s), self._ticks))
        self._ticks = 0
        if wanted and not self._hook:
            self._hook = torch.nn.modules.module.register_module_forward_hook(self._after_module)
        elif self._hook and not wanted:
            self._hook.remove()
            self._hook = None
            self._marks.clear()

    def _after_module(self, _module: Any, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        first = output[0] if isinstance(output, tuple) and output else output
        if isinstance(first, torch.Tensor) and first.grad_fn is not None:
            first.grad_fn.register_prehook(self._tick)
        self._tick()

    def _tick(self, _gradients: Any = None) -> None:
        self._ticks += 1
        if self._ticks % self._stride == 0 and (mark := self._mark()):
            self._marks.append(mark)
            if len(self._marks) > DEPTH:
                self._marks.popleft().synchronize()


def mark_on_gpu() -> Any:
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return None
    event = torch.cuda.Event()
    event.record()
    return event
