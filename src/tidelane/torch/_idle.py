"""Waiting for a replica to end work that nobody is waiting for.

A request whose caller has gone counts as over, but most servers compute its answer all the same.
"""

import sys
import threading
import time
from traceback import walk_stack

import torch

LOOK_EVERY_S = 0.001
QUIET_LOOKS = 8
SPIN_PATIENCE_S = 1.0
"""A thread that runs this long without calling a module is taken to be polling."""


def await_idle() -> None:
    """Returns when no other thread is in a module, or running between two calls of one."""
    quiet, called_at_s = 0, time.monotonic()
    while quiet < QUIET_LOOKS:
        if _any_in_a_module():
            quiet, called_at_s = 0, time.monotonic()
        elif time.monotonic() < called_at_s + SPIN_PATIENCE_S and _any_running():
            quiet = 0
        else:
            quiet += 1
        time.sleep(LOOK_EVERY_S)


def _any_in_a_module() -> bool:
    call, own = torch.nn.Module.__call__.__code__, threading.get_ident()
    tops = [frame for thread, frame in sys._current_frames().items() if thread != own]
    return any(frame.f_code is call for top in tops for frame, _ in walk_stack(top))


def _any_running() -> bool:
    """A thread that waits for the GPU spins, so it counts."""
    own = threading.current_thread()
    return any(
        _state(thread.native_id) == b"R" for thread in threading.enumerate() if thread != own
    )


def _state(native_id: int | None) -> bytes:
    try:
        with open(f"/proc/self/task/{native_id}/stat", "rb") as stat:
            return stat.read().rpartition(b") ")[2][:1]
    except OSError:
        return b""
