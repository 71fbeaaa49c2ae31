"""The model servers that can sleep, by their names in a service's `offload`."""

from collections.abc import Sequence

SLEEP_FLAGS = {
    "vllm": ("--enable-sleep-mode",),
    # Without the second, SGLang drops its weights and wakes to answer with garbage.
    "sglang": ("--enable-memory-saver", "--enable-weights-cpu-backup"),
}


def lacking(flags: Sequence[str]) -> str:
    """Why a server cannot sleep; empty if it lacks none of its flags."""
    return f"it needs {' and '.join(flags)} on its command line" if flags else ""
