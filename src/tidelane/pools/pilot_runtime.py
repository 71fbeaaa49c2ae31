"""Running work on a node that Slurm or Mesos may take back at any moment.

Both end a pilot by signalling its processes, so work may die just before the agent hears of it.
Reported as it is, that would fail the job, or pass it: a shell whose child is killed may exit
with 0. Left unsaid, the node goes and the job is queued again.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from tidelane.agent.runtime import Ending, Running, Runtime
from tidelane.model.protocol import Launch

SIGNAL_LAG_S = 1.0
CANCEL_WINDOW_S = 10.0


class PilotRuntime:
    def __init__(self, runtime: Runtime, emulated_gpus: Sequence[str]) -> None:
        """`emulated_gpus` are Slurm's numbers for the GPUs, where no driver tells them."""
        self._runtime, self._emulated_gpus = runtime, emulated_gpus
        self.running: set[Running] = set()
        self.recalled = asyncio.Event()
        self._cancel_expected_until_s = 0.0

    def expect_cancel(self) -> None:
        """A cancellation begins with SIGCONT to every process. Preemption and time-outs do not."""
        self._cancel_expected_until_s = time.monotonic() + CANCEL_WINDOW_S

    async def await_certainty(self, at_least_s: float) -> None:
        """Return once it is known whether the node is being taken back."""
        until_s = time.monotonic() + at_least_s
        while (left_s := max(until_s, self._cancel_expected_until_s) - time.monotonic()) > 0:
            if self.recalled.is_set():
                return
            await asyncio.sleep(min(left_s, 0.05))

    def recall(self) -> None:
        self.recalled.set()
        for running in self.running:
            running.stop()

    def prepare(self, folder: Path, launch: Launch) -> None:
        self._runtime.prepare(folder, launch)

    async def start(self, folder: Path, launch: Launch, env: Mapping[str, str]) -> Running | Ending:
        if self.recalled.is_set():
            await asyncio.Event().wait()
        if self._emulated_gpus:
            gpus = ",".join(self._emulated_gpus[index] for index in launch.devices)
            env = {**env, "CUDA_VISIBLE_DEVICES": gpus}
        begun = await self._runtime.start(folder, launch, env)
        return begun if isinstance(begun, Ending) else self._watched(begun)

    async def adopt(self, folder: Path) -> Running | Ending | None:
        found = await self._runtime.adopt(folder)
        return found if found is None or isinstance(found, Ending) else self._watched(found)

    def _watched(self, running: Running) -> Running:
        self.running.add(running)
        return cast(Running, _PilotTask(self, running))


class _PilotTask:
    def __init__(self, runtime: PilotRuntime, running: Running) -> None:
        self._pilot, self._running = runtime, running
        self._ordered, self._began_s = asyncio.Event(), time.monotonic()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._running, name)

    def stop(self) -> None:
        self._ordered.set()
        self._running.stop()

    async def ending(self) -> Ending:
        ending = await self._running.ending()
        self._pilot.running.discard(self._running)
        if not self._ordered.is_set():
            clean = ending.exit_code == 0 and not ending.stopped
            # A success waits no longer than it took, so that short jobs stay fast.
            patience_s = time.monotonic() - self._began_s if clean else SIGNAL_LAG_S
            await self._pilot.await_certainty(min(patience_s, SIGNAL_LAG_S))
        if self._pilot.recalled.is_set():
            await self._ordered.wait()
            return replace(ending, stopped=True)
        return ending
