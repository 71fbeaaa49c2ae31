"""A task's latest order, kept on disk for the next agent, and waiting for it to change."""

import asyncio
import logging
import math
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tidelane.host.daemon import race, woken
from tidelane.host.home import write_private
from tidelane.model.protocol import Assignment, Barrier
from tidelane.model.states import Goal
from tidelane.model.units import SECOND

log = logging.getLogger(__name__)

RECORD_FILE = "task.json"


class TaskRecord(msgspec.Struct):
    """What the next agent needs to take a task over, even while the server is away."""

    assignment: Assignment
    port: int = 0
    offloaded: bool = msgspec.field(default=False, name="parked")
    """Set before an offload begins, and cleared when its state is back."""


class TaskOrders:
    def __init__(self, folder: Path, record: TaskRecord) -> None:
        self._folder, self.record = folder, record
        self.news, self.told_to_stop = asyncio.Event(), asyncio.Event()
        self._barrier_moved, self._hurried = asyncio.Event(), asyncio.Event()
        self._kill_at_s, self._grace_ends_s = math.inf, 0.0

    @property
    def assignment(self) -> Assignment:
        return self.record.assignment

    def take(self, assignment: Assignment) -> None:
        self.record.assignment = assignment
        self._barrier_moved.set()
        if assignment.goal is Goal.STOP and not self._grace_ends_s:
            self._grace_ends_s = time.monotonic() + assignment.launch.grace_ns / SECOND
        (self.told_to_stop if assignment.goal is Goal.STOP else self.news).set()

    def move_barrier(self, barrier: Barrier) -> None:
        self.record.assignment = replace(self.assignment, barrier=barrier)
        self._barrier_moved.set()

    def kill_within(self, time_ns: int) -> None:
        """Cut short the time to stop that its launch gave it."""
        self._kill_at_s = min(self._kill_at_s, time.monotonic() + time_ns / SECOND)
        self._hurried.set()

    async def await_recall(self) -> None:
        """Returns when its GPUs are wanted."""
        while self.assignment.goal is Goal.RUN:
            await woken(self._barrier_moved)

    async def await_end_of_grace(self) -> None:
        await self.await_stop()
        await race(asyncio.sleep(self._grace_ends_s - time.monotonic()), self.await_kill_time())

    async def await_kill_time(self) -> None:
        while (left_s := self._kill_at_s - time.monotonic()) > 0:
            await woken(self._hurried, left_s if left_s < math.inf else None)

    async def await_stop(self) -> None:
        await self.told_to_stop.wait()

    async def await_barrier(self, wanted: Barrier) -> None:
        while self.assignment.barrier is not wanted:
            await woken(self._barrier_moved)

    def save(self) -> None:
        try:
            self.write()
        except OSError as error:
            log.warning("cannot write to %s: %s", self._folder, error.strerror)

    def write(self) -> None:
        # The environment may hold secrets, and only a launch needs it.
        bare = replace(self.assignment, launch=replace(self.assignment.launch, env={}))
        record = replace(self.record, assignment=bare)
        write_private(self._folder / RECORD_FILE, msgspec.json.encode(record))
