"""Offload from the outside, by NVIDIA's checkpoint API."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path

from tidelane.agent.freezer import Freezer
from tidelane.agent.offload import Failed, Outlook, cuda_checkpoint
from tidelane.agent.runtime import Running
from tidelane.model.hardware import Hardware, model_words
from tidelane.model.protocol import Launch

LOCK_S = 30
MIN_MIB_PER_S = 512
"""Well under the 1.3 GiB/s of an H200, so that only a call that hangs runs out of time."""
_HOLDER = "offload"


def obstacle(launch: Launch, hardware: Hardware) -> str:
    """Where the driver's checkpoint is known to fail or to hang."""
    if len(launch.devices) != 1 or launch.spec.nodes != 1:
        return "the driver's checkpoint is only for work on one GPU"
    if launch.devices[0] >= len(hardware.devices):
        return "the driver's checkpoint is only for NVIDIA GPUs"
    if "MIG" in model_words(hardware.devices[launch.devices[0]].model):
        return "the driver's checkpoint does not support MIG"
    return ""


class Driver:
    def __init__(self, running: Running, launch: Launch, hardware: Hardware) -> None:
        self._running, self._obstacle = running, obstacle(launch, hardware)
        self._limit_s = LOCK_S + launch.gpu_memory_mib / MIN_MIB_PER_S
        self._copy_ns = 0

    def outlook(self) -> Outlook:
        return Outlook(can_offload=not self._obstacle, copy_ns=self._copy_ns)

    async def prepare(self) -> None:
        pass

    async def out(self) -> None:
        if self._obstacle:
            raise Failed(self._obstacle)
        began_ns = time.monotonic_ns()
        await self._call("out")
        self._copy_ns = time.monotonic_ns() - began_ns

    async def back(self) -> None:
        await self._call("back")

    async def _call(self, way: str) -> None:
        """In a process of its own, because nothing can interrupt a call that hangs."""
        pids = [str(pid) for pid in self._running.pids() if _has_cuda(pid)]
        helper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", cuda_checkpoint.__file__, way, str(LOCK_S), *pids),
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            _, complaint = await asyncio.wait_for(helper.communicate(), self._limit_s)
        except TimeoutError:
            raise Failed(f"the driver gave no answer in {self._limit_s:.0f} s") from None
        finally:
            with suppress(ProcessLookupError):
                helper.kill()
        if helper.returncode:
            lines = complaint.decode(errors="replace").splitlines()
            raise Failed(lines[-1] if lines else "the call into the driver crashed")


class EmulatedDriver:
    """An emulated GPU holds nothing to move, and all that a program would notice is the stop."""

    def __init__(self, freezer: Freezer, launch: Launch, hardware: Hardware) -> None:
        self._freezer, self._obstacle = freezer, obstacle(launch, hardware)

    def outlook(self) -> Outlook:
        return Outlook(can_offload=not self._obstacle, state_mib=1)

    async def prepare(self) -> None:
        pass

    async def out(self) -> None:
        self._freezer.apply(_HOLDER)
        await self._freezer.stopped()

    async def back(self) -> None:
        self._freezer.release(_HOLDER)


def _has_cuda(pid: int) -> bool:
    try:
        return b"/libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
