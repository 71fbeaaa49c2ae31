"""Bringing one process to what its agent has ordered, and telling the agent how that went."""

import os
import sys
import threading
import time
from functools import cache

import torch

from tidelane.torch._agent_client import OFFLOAD, PAUSE, RUN, AgentClient
from tidelane.torch._discovery import Inventory, discover
from tidelane.torch._host_buffers import HostBuffers, wait_for

CONTEXT_MIB = 768
"""Of a process's share, this is left for what PyTorch's allocator does not count."""
_LONGEST_REASON = 400


class Mover:
    def __init__(self, line: AgentClient) -> None:
        self._agent = line
        self._buffers = HostBuffers(grew=lambda size: line.tell(pinned_mib=_mib(size)))
        # On emulated GPUs the CPU's tensors stand in, so that all the rest is the real thing.
        self._device_type = "cpu" if os.environ.get("TIDELANE_EMULATED") else "cuda"
        self.reached = RUN
        self._failed_at = self._obstacle = ""

    def look_around(self, obstacle: str = "") -> None:
        for gpu in _gpus_in_use():
            hold_to_share(gpu)
        found = self._discover()
        if self._note(found, obstacle):
            self._buffers.build_ahead(found.blocks)

    def obey(self) -> None:
        """Call it only while nothing uses the process's tensors."""
        goal = self._agent.goal
        if goal in (self.reached, self._failed_at):
            return
        try:
            if goal == OFFLOAD:
                self._offload()
            elif self.reached == OFFLOAD:
                self._buffers.fetch()
            elif goal == PAUSE:
                wait_for(self._discover().blocks)
        except (RuntimeError, MemoryError, OSError) as error:
            self._failed_at = goal
            self._agent.tell(fault=_reason(error))
        else:
            self.reached, self._failed_at = goal, ""
            self._agent.tell(reached=goal, fault="")

    def settle_on_host(self) -> None:
        self._buffers.settle_here()

    def _offload(self) -> None:
        began_ns, found = time.monotonic_ns(), self._discover()
        if not self._note(found):
            raise RuntimeError(found.obstacle)
        self._buffers.park(found.blocks)
        self._agent.tell(copy_ns=time.monotonic_ns() - began_ns)

    def _discover(self) -> Inventory:
        found: list[Inventory] = []

        def look() -> None:
            try:
                found.append(discover(self._device_type))
            except Exception as error:  # An odd tensor may cost the program this rung, and no more.
                found.append(Inventory([], f"its tensors cannot be listed: {_reason(error)}"))

        # In the main thread, that would also catch what the program's signal handlers raise.
        looker = threading.Thread(target=look, name="tidelane discover")
        looker.start()
        looker.join()
        return found.pop()

    def _note(self, found: Inventory, obstacle: str = "") -> bool:
        """Returns whether it can offload."""
        obstacle = obstacle or found.obstacle
        if obstacle and obstacle != self._obstacle:
            message = f"tidelane: this process will be evicted, not offloaded: {obstacle}."
            print(message, file=sys.stderr, flush=True)
        self._obstacle = obstacle
        self._agent.tell(state_mib=max(_mib(found.size), 1), obstacle=obstacle)
        return not obstacle


def _mib(size: int) -> int:
    return -(-size >> 20)


def _reason(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:_LONGEST_REASON]


def _gpus_in_use() -> list[int]:
    """Not the current one: a rank that never chose one would open a context on GPU 0."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [gpu for gpu in range(count) if torch.cuda.memory_reserved(gpu)]


@cache
def hold_to_share(gpu: int) -> None:
    """Past its share, PyTorch raises its usual out-of-memory error."""
    share_mib = int(os.environ.get("TIDELANE_GPU_MEMORY_MIB", 0))
    if share_mib:
        allowed = max(share_mib - CONTEXT_MIB, share_mib // 2) << 20
        total = torch.cuda.get_device_properties(gpu).total_memory
        with torch.cuda.device(gpu):  # The call makes that GPU the current one, and leaves it so.
            torch.cuda.set_per_process_memory_fraction(min(allowed / total, 1.0), gpu)
