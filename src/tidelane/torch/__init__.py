"""Lets a PyTorch job or model server give its GPU back without losing work.

    import tidelane.torch
    tidelane.torch.attach()

`offload: torch` in a spec does the same with no change to the program. Outside Tidelane every
function here does nothing. This package needs only PyTorch, on Python 3.10 or later.
"""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from tidelane.torch._checkpoint_report import saved

if TYPE_CHECKING:
    from tidelane.torch._session import Session

__all__ = ["attach", "saved", "step"]

_attached: "Session | None" = None


def attach(save: Callable[[], object] | None = None) -> None:
    """Let Tidelane pace this process, and move its GPU state at a step boundary.

    If `save` is given, SIGTERM makes every rank call it at one and the same boundary and then
    exit. If the job is offloaded at that time, its tensors are on the CPU when `save` runs.
    """
    global _attached
    if folder := os.environ.get("TIDELANE_CONTROL"):
        from tidelane.torch._session import Session

        _attached = _attached or Session(folder)
        if save:
            _attached.save_on_the_way_out(save)


def step() -> None:
    """Mark a step boundary. Until the first call, each `optimizer.step()` ends with one."""
    attach()
    if _attached:
        _attached.marked_boundary()
