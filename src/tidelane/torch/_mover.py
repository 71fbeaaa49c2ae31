"""Bringing one process to what its agent has ordered, and telling the agent how that went."""

import os
import sys
import threading
import time
from contextlib import suppress

from tidelane.torch import _cpu_fallback, _ddp, _methods
from tidelane.torch._agent_client import OFFLOAD, PAUSE, RUN, AgentClient
from tidelane.torch._devices import Cuda, Emulated
from tidelane.torch._discovery import Inventory, discover
from tidelane.torch._memory_cap import MemoryCap

_MAX_REASON_LENGTH = 400


class Mover:
    def __init__(self, agent: AgentClient) -> None:
        self._agent = agent
        self._device = Emulated() if os.environ.get("TIDELANE_EMULATED") else Cuda()
        self._method = _methods.choose(self._device, lambda n: agent.tell(pinned_mib=_mib(n)))
        self.cap = MemoryCap(self._device)
        self.reached = RUN
        self._offloaded = Inventory()
        self._gpus: list[int] = []
        self._failed_at = self._obstacle = ""
        self._moving = threading.RLock()

    def look_around(self, obstacle: str = "", idle: bool = False) -> None:
        self._gpus = self._device.in_use()
        self.cap.apply(self._gpus)
        found, own_obstacle = self._discover()
        if self._note(found, obstacle or own_obstacle):
            with self._moving:
                self._method.prepare(found, idle)

    def keep_to_grant(self) -> None:
        """From any thread. It may empty the cache, and to free an unmapped segment is fatal."""
        if self._moving.acquire(blocking=False):
            try:
                if self.reached != OFFLOAD:
                    with suppress(RuntimeError):  # The program's next call to CUDA will tell.
                        self.cap.measured(self._agent.held_mib)
            finally:
                self._moving.release()

    def obey(self) -> None:
        """Call it only while nothing uses the process's tensors."""
        goal = self._agent.goal
        if goal not in (self.reached, self._failed_at):
            with self._moving:
                self._reach(goal)

    def _reach(self, goal: str) -> None:
        try:
            if goal == OFFLOAD:
                self._offload()
            elif self.reached == OFFLOAD:
                self._method.restore()
                self._offloaded = Inventory()
            elif goal == PAUSE:
                self._device.synchronize()
        except (RuntimeError, MemoryError, OSError) as error:
            self._failed_at = goal
            self._agent.tell(fault=_reason(error))
        else:
            self.reached, self._failed_at = goal, ""
            self._agent.tell(reached=goal, fault="")

    def fall_back_to_cpu(self) -> None:
        """For good. A rank that is not offloaded does so too if any other of its gang is."""
        if self.reached == OFFLOAD:
            found = self._offloaded
            _cpu_fallback.point_at_copies(self._method.copies(found))
        else:
            found = self._discover()[0]
        _cpu_fallback.point_at_copies(
            (block, block.storage.cpu())
            for block in (*found.movable, *found.exported, *found.foreign)
            if not block.tensors[0].is_cpu
        )
        self.cap.close(self._gpus)
        _cpu_fallback.redirect_to_cpu()
        for module in found.ddp_modules:
            with suppress(RuntimeError):  # The program may only want to save.
                _ddp.rebuild_on_host(module)

    def _offload(self) -> None:
        began_ns = time.monotonic_ns()
        found, obstacle = self._discover()
        if not self._note(found, obstacle):
            raise RuntimeError(obstacle)
        self._method.offload(found)
        self._offloaded = found
        self._agent.tell(copy_ns=time.monotonic_ns() - began_ns)

    def _discover(self) -> tuple[Inventory, str]:
        """Returns what there is, and why it cannot be offloaded."""
        results: list[tuple[Inventory, str]] = []

        def look() -> None:
            try:
                found = discover(self._device.type)
                results.append((found, self._method.obstacle(found)))
            except Exception as error:  # An odd tensor may cost the program this rung, and no more.
                results.append((Inventory(), f"its tensors cannot be listed: {_reason(error)}"))

        # In the main thread, that would also catch what the program's signal handlers raise.
        looker = threading.Thread(target=look, name="tidelane discovery")
        looker.start()
        looker.join()
        return results.pop()

    def _note(self, found: Inventory, obstacle: str) -> bool:
        """Returns whether it can offload."""
        if obstacle and obstacle != self._obstacle:
            message = f"tidelane: this process will be evicted, not offloaded: {obstacle}."
            print(message, file=sys.stderr, flush=True)
        self._obstacle = obstacle
        state_mib = max(_mib(self._method.state_bytes(found)), 1)
        self._agent.tell(state_mib=state_mib, obstacle=obstacle[:_MAX_REASON_LENGTH])
        return not obstacle


def _mib(size: int) -> int:
    return -(-size >> 20)


def _reason(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:_MAX_REASON_LENGTH]
