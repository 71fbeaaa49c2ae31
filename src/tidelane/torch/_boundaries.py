"""The points at which a job can give way, and how far apart they are.

The end of a step is best, since a script can save there. Where steps are long, the end of each
backward pass serves too: its activations are gone, and its gradients are tensors like any other.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

MAX_STEP_WAIT_S = 2.0
"""The end of a shorter step is waited for."""


class Position(NamedTuple):
    steps: int = 0
    passes: int = 0
    """Backward passes since the last step ended."""

    @property
    def step_end(self) -> "Position":
        return Position(self.steps + 1)


class _Timing(NamedTuple):
    step_s: float = 0.0
    max_gap_s: float = 0.0


class Progress:
    """Counts steps and passes, and times them. The shortest is one that no pause has stretched."""

    def __init__(self) -> None:
        self.position = Position()
        self.whole_steps_only = False
        self._last_steps_passes = 0
        self._current = _Timing()
        self._recent: deque[_Timing] = deque(maxlen=8)
        self._since_s = time.monotonic()

    @property
    def step_s(self) -> float:
        return min((timing.step_s for timing in self._recent), default=0.0)

    @property
    def upcoming(self) -> Position:
        """The next boundary at which to give way."""
        steps, passes = self.position
        if self._waits_for_step_end or self._last_steps_passes in (0, passes + 1):
            return self.position.step_end
        return Position(steps, passes + 1)

    def wait_s(self, mid_step: bool) -> float:
        """The longest wait for a boundary. Until a whole step is timed, what has been seen."""
        timings = self._recent or [self._current]
        if mid_step and not self._waits_for_step_end:
            return min(timing.max_gap_s for timing in timings)
        return min(timing.step_s for timing in timings)

    def pass_ended(self) -> bool:
        """Returns whether this is a boundary. A step's last pass is not: its end is nearer."""
        self.position = Position(self.position.steps, self.position.passes + 1)
        is_last = self.position.passes == self._last_steps_passes
        if is_last or self.whole_steps_only or not self.position.steps:
            return False
        self._close_gap()
        return True

    def step_ended(self) -> None:
        self._close_gap()
        # A second optimizer steps right after the first, which says nothing of a step's length.
        if self.position.passes or not self._last_steps_passes:
            if self.position.steps:
                self._recent.append(self._current)
            self._last_steps_passes = self.position.passes
        self._current = _Timing()
        self.position = self.position.step_end

    def count_from_here(self) -> None:
        """Ranks may have taken different numbers of steps before they had a process group."""
        self.position = Position(1)

    def going_on(self) -> None:
        """Time that was spent at a boundary is no part of a step."""
        self._since_s = time.monotonic()

    @property
    def _waits_for_step_end(self) -> bool:
        return self.whole_steps_only or (bool(self._recent) and self.step_s <= MAX_STEP_WAIT_S)

    def _close_gap(self) -> None:
        gap_s, (step_s, max_gap_s) = time.monotonic() - self._since_s, self._current
        self._current = _Timing(step_s + gap_s, max(max_gap_s, gap_s))
        self.going_on()


def watch(after_backward: Callable[[], None], after_optimizer: Callable[[], None]) -> None:
    """Autograd's own callbacks run inside the engine, before DDP's and FSDP's have finished."""
    backward = torch.autograd.backward

    @wraps(backward)
    def backward_and_tell(*args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        if _in_plain_python():
            after_backward()

    def tell(*_: Any) -> None:
        if _in_plain_python():
            after_optimizer()

    torch.autograd.backward = backward_and_tell
    register_optimizer_step_post_hook(tell)


def _in_plain_python() -> bool:
    if torch.compiler.is_compiling():
        return False
    in_backward = torch._C._current_graph_task_id() != -1
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (in_backward or capturing)
