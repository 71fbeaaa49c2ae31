"""The one account of GPU memory behind the doubles for NVML, libcuda, vLLM and SGLang.

What a process holds is the file `ledger/CARD-PID` beside the file that FAKE_NVML names. A test can
also state holdings, as a card's `processes`. Amounts are in MiB.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

CONTEXT_MIB = 520
NCCL_MIB = 600
DEFAULT_CARD_MIB = 81920


def _folder():
    return Path(os.environ["FAKE_NVML"]).with_name("ledger")


def _card(index):
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())[index]


def allocated(index):
    """By process id. It includes processes that have ended."""
    held = {}
    for entry in _folder().glob(f"{index}-*"):
        with suppress(FileNotFoundError):
            held[int(entry.name.partition("-")[2])] = int(entry.read_text())
    return held


class Context:
    """This process on the GPUs that it may see, with the same amounts on each."""

    def __init__(self):
        self._indexes = [int(index) for index in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        self.total_mib = _card(self._indexes[0]).get("mib", DEFAULT_CARD_MIB)
        self._held_mib = 0
        self.allocate(CONTEXT_MIB + NCCL_MIB * (len(self._indexes) > 1))

    @property
    def free_mib(self):
        return self.total_mib - max(map(self._used_mib, self._indexes))

    def allocate(self, mib):
        if mib > self.free_mib:
            raise MemoryError(f"CUDA out of memory: {mib}MiB asked, {self.free_mib}MiB free")
        self._held_mib += mib
        _folder().mkdir(exist_ok=True)
        for index in self._indexes:
            draft = _folder() / f"draft-{os.getpid()}"
            draft.write_text(str(self._held_mib))
            draft.replace(_folder() / f"{index}-{os.getpid()}")

    def free(self, mib):
        self.allocate(-mib)

    @staticmethod
    def _used_mib(index):
        stated = {int(pid): mib for pid, mib in _card(index).get("processes", {}).items()}
        held = allocated(index) | stated
        return sum(mib for pid, mib in held.items() if Path(f"/proc/{pid}").exists())
