"""Holding those who share a GPU to what was booked, by what the driver says is really there."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from tidelane.agent.devices import Devices, Memory
from tidelane.agent.offload import Failed
from tidelane.agent.task import Task
from tidelane.model.states import Goal, Phase
from tidelane.model.units import format_size

PATROL_S = 0.2
PATROLS_TO_SHRINK = 5
MEMORY_POLL_S = 0.005
RESIDUE_PATIENCE_S = 2.0
"""How long memory may take to show as free before an offloaded job is blamed for it."""
MEMORY_PATIENCE_S = 60.0
SLACK_MIB = 256
"""The driver's own use varies by this much, and foreign use is rounded by it."""


class Guard:
    def __init__(self, devices: Devices, tasks: Mapping[str, Task]) -> None:
        self._devices, self._tasks = devices, tasks
        self._overruns: dict[tuple[str, int], int] = {}
        """For how many patrols each task has been over its grant on each GPU."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PATROL_S)
            await self.patrol()

    async def patrol(self) -> None:
        present = [task for task in self._tasks.values() if task.status.phase is not Phase.EXITED]
        on: dict[int, list[Task]] = {}
        for task in present:
            for index in task.devices:
                on.setdefault(index, []).append(task)
        for task in present:
            task.pace(any(o.replica and o.replica.accepting for i in task.devices for o in on[i]))
        shared: dict[int, dict[str, int]] = {}
        for index, sharers in on.items():
            # A sleeper cannot be harmed until it is told to wake.
            awake = [task for task in sharers if task.assignment.goal is not Goal.OFFLOAD]
            if len(awake) > 1 and (memory := await self._memory(index)):
                shared[index] = {task.id: _held_mib(task, memory) for task in awake}
                self._hold_to_grants(awake, index, shared[index], memory.free_mib)
        for task in present:
            held_mib = tuple(shared.get(index, {}).get(task.id, 0) for index in task.devices)
            task.measured(held_mib if any(held_mib) else ())
        self._overruns = {
            (id_, index): patrols
            for (id_, index), patrols in self._overruns.items()
            if id_ in shared.get(index, ())
        }

    def _hold_to_grants(
        self, sharers: Sequence[Task], index: int, held_mib: Mapping[str, int], free_mib: int
    ) -> None:
        """A job is killed. A replica is stopped, and only when it has taken another's memory."""
        staying = [task for task in sharers if task.assignment.goal is not Goal.STOP]
        owed_mib = sum(max(t.assignment.launch.gpu_memory_mib - held_mib[t.id], 0) for t in staying)
        crowded = owed_mib > free_mib + SLACK_MIB
        for task in sharers:
            launch, patrols = task.assignment.launch, self._overruns.pop((task.id, index), 0)
            if held_mib[task.id] <= launch.gpu_memory_mib + SLACK_MIB:
                continue
            if task.can_shrink and patrols < PATROLS_TO_SHRINK:
                # A paused job cannot shrink, so it gets more time unless others lack memory.
                self._overruns[task.id, index] = patrols + (crowded or not task.is_paused)
                continue
            fault = (
                f"it used {format_size(held_mib[task.id])} of GPU {index}, which it shares, and "
                f"was granted {format_size(launch.gpu_memory_mib)}. Raise its gpu_memory."
            )
            if not launch.is_service:
                task.kill(fault)
            elif crowded and task in staying:
                task.abandon(fault)

    async def await_memory(self, task: Task) -> None:
        """Returns when each of its GPUs shows as much free as it was granted."""
        began_s, granted_mib = time.monotonic(), task.assignment.launch.gpu_memory_mib
        for index in task.devices:
            while memory := await self._memory(index):
                there_mib = memory.free_mib + _held_mib(task, memory)
                if there_mib + SLACK_MIB >= granted_mib:
                    break
                waited_s = time.monotonic() - began_s
                if waited_s > MEMORY_PATIENCE_S:
                    there, granted = format_size(there_mib), format_size(granted_mib)
                    raise Failed(f"GPU {index} has {there} free, and it was granted {granted}")
                if waited_s > RESIDUE_PATIENCE_S:
                    self._blame_residue(task, index, memory, granted_mib - there_mib - SLACK_MIB)
                await asyncio.sleep(PATROL_S if waited_s > RESIDUE_PATIENCE_S else MEMORY_POLL_S)

    def _blame_residue(self, waiting: Task, index: int, memory: Memory, short_mib: int) -> None:
        """No work is given up for memory that would still be too small."""
        offloaded = [
            (held_mib, task.id)
            for task in self._tasks.values()
            if task is not waiting and task.status.phase is Phase.OFFLOADED
            if (held_mib := _held_mib(task, memory))
        ]
        if sum(held_mib for held_mib, _ in offloaded) >= short_mib:
            held_mib, id_ = max(offloaded)
            self._tasks[id_].complain(f"it left {format_size(held_mib)} on GPU {index}")

    async def _memory(self, index: int) -> Memory | None:
        if not self._devices.measured:
            return None
        return await asyncio.to_thread(self._devices.memory, index)


def _held_mib(task: Task, memory: Memory) -> int:
    return memory.held_by(task.running.pids()) if task.running else 0
