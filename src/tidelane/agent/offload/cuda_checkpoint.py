"""`python cuda_checkpoint.py out|back LOCK_SECONDS PID...` moves CUDA processes off a GPU or back.

It needs driver 570 or later and only the standard library, so that it starts in milliseconds.
"""

import ctypes
import sys
from contextlib import suppress

RUNNING, LOCKED, CHECKPOINTED, BROKEN = range(4)


class LockArguments(ctypes.Structure):
    _fields_ = (
        ("timeout_ms", ctypes.c_uint),
        ("reserved0", ctypes.c_uint),
        ("reserved1", ctypes.c_uint64 * 7),
    )


class Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            sys.exit(f"cannot load NVIDIA's driver: {error}")
        if not hasattr(self._library, "cuCheckpointProcessGetState"):
            sys.exit("this driver has no checkpoint API, which came with version 570")
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(code, ctypes.byref(text))
            sys.exit(f"{name} gave {text.value.decode() if text.value else code}")

    def state(self, pid: int) -> int | None:
        """None for a process that has loaded the library and not begun to use it."""
        state = ctypes.c_int()
        if self._library.cuCheckpointProcessGetState(pid, ctypes.byref(state)):
            return None
        if state.value == BROKEN:
            sys.exit(f"an earlier checkpoint has left process {pid} broken")
        return state.value


def main(way: str, lock_s: str, *pids: str) -> None:
    cuda, lock = Cuda(), LockArguments(int(lock_s) * 1000)
    users = [pid for pid in map(int, pids) if cuda.state(pid) is not None]
    if not users:
        sys.exit("the driver knows none of its processes")
    # All are locked before any is moved, since they may be waiting for each other's kernels.
    steps = {
        "out": ((RUNNING, "Lock", ctypes.byref(lock)), (LOCKED, "Checkpoint", None)),
        "back": ((CHECKPOINTED, "Restore", None), (LOCKED, "Unlock", None)),
    }
    try:
        for state, verb, arguments in steps[way]:
            for pid in users:
                if cuda.state(pid) == state:
                    cuda.call(f"cuCheckpointProcess{verb}", pid, arguments)
    except SystemExit:
        # It will be evicted, and could not use its grace to save while locked.
        for pid in users:
            with suppress(SystemExit):
                if cuda.state(pid) == LOCKED:
                    cuda.call("cuCheckpointProcessUnlock", pid, None)
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
