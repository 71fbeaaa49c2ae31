"""What a node's devices and tasks use, who else is on the devices, and which have failed."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from tidelane.agent.devices import Devices, Reading
from tidelane.agent.process_tree import stat_fields
from tidelane.agent.reflex import Reflex
from tidelane.agent.task import Task
from tidelane.model.hardware import Hardware
from tidelane.model.protocol import HEARTBEAT_S, Heartbeat, Hello
from tidelane.model.reports import Load
from tidelane.model.states import Phase
from tidelane.model.units import NEVER

log = logging.getLogger(__name__)

FOREIGN_STEP_MIB = 256
"""Foreign use is told in steps of this, since each change is journaled and planned for."""
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


@dataclass
class _Meter:
    load: Load
    ticks: dict[int, int] = field(default_factory=dict)
    energy_mj: float = 0


class Sampler:
    def __init__(self, devices: Devices, tasks: Mapping[str, Task], reflex: Reflex) -> None:
        self._devices, self._tasks, self._reflex = devices, tasks, reflex
        self._hardware = devices.hardware()
        self._readings: tuple[Reading, ...] = ()
        self._read_at_s = time.monotonic()
        self._meters: dict[str, _Meter] = {}
        self._foreign_mib: list[int] = []
        self._ready = asyncio.Event()
        self.amend: Callable[[Hardware], Hardware] | None = None
        """Adds what the node's host knows of the devices."""
        self._notice_ns = NEVER

    def hardware(self) -> Hardware:
        return self._hardware

    def note_notice(self, ends_ns: int) -> None:
        """The node's cloud will take it away then."""
        self._notice_ns = ends_ns

    async def renewed(self, hello: Hello) -> Hello:
        """With the devices' present faults and foreign use, and the cloud's notice."""
        await self._ready.wait()
        hello = replace(hello, expires_ns=min(hello.expires_ns, self._notice_ns))
        if not (self._devices.measured or self.amend):
            return hello
        hardware = replace(hello.hardware, devices=self._hardware.devices)
        return replace(hello, hardware=self.amend(hardware) if self.amend else hardware)

    def heartbeat(self) -> Heartbeat:
        loads = tuple(self._load(task) for task in self._tasks.values() if task.running)
        return Heartbeat(loads, tuple(reading.load for reading in self._readings))

    async def run(self) -> None:
        while True:
            measured = self._devices.measured
            try:
                self.take_in(await asyncio.to_thread(self._devices.read) if measured else ())
            except Exception:
                log.exception("cannot measure this node")
            self._ready.set()
            await asyncio.sleep(HEARTBEAT_S)

    def take_in(self, readings: tuple[Reading, ...]) -> None:
        now_s = time.monotonic()
        lapse_s, self._read_at_s = max(now_s - self._read_at_s, 1e-3), now_s
        pids = {id_: task.running.pids() for id_, task in self._tasks.items() if task.running}
        self._meters = {id_: self._meters.get(id_) or _Meter(Load(id_)) for id_ in pids}
        for id_, meter in self._meters.items():
            _meter_host(meter, pids[id_], lapse_s)
            self._tasks[id_].refresh()
        if readings:
            self._meter_gpus(readings, pids, lapse_s)
            self._describe(readings, {pid for own in pids.values() for pid in own})
        self._readings = readings

    def _load(self, task: Task) -> Load:
        load = meter.load if (meter := self._meters.get(task.id)) else Load(task.id)
        if yielder := self._reflex.yielders.get(task.id):
            return replace(
                load,
                paused=yielder.paused_since_ns is not None,
                pauses=yielder.pauses,
                paused_ns=yielder.paused_ns,
                stopping_ns=yielder.stopping_ns,
            )
        return replace(load, busy_ns=task.replica.busy_ns if task.replica else 0)

    def _meter_gpus(
        self, readings: Sequence[Reading], pids: Mapping[str, list[int]], lapse_s: float
    ) -> None:
        for id_, meter in self._meters.items():
            own = [index for index in self._tasks[id_].devices if index < len(readings)]
            if not own:
                continue
            shares = {index: _share(readings[index], pids[id_]) for index in own}
            drawing = {i: mw for i in own if (mw := readings[i].load.power_mw) is not None}
            for index, power_mw in drawing.items():
                spent_mj = self._spent_mj(index, readings[index])
                meter.energy_mj += shares[index] * (spent_mj or power_mw * lapse_s)
            busy = [_busy_milli(readings[index], pids[id_]) for index in own]
            timed = not any("MIG" in self._hardware.devices[index].model for index in own)
            meter.load = replace(
                meter.load,
                gpu_milli=sum(busy) // len(own) if timed else None,
                gpu_memory_mib=max(_held_mib(readings[index], pids[id_]) for index in own),
                power_mw=round(sum(shares[i] * drawing[i] for i in drawing)) if drawing else None,
                energy_mj=round(meter.energy_mj) if drawing else None,
            )

    def _spent_mj(self, index: int, reading: Reading) -> int:
        """By the driver's counter since the last reading; 0 if there is none."""
        before = self._readings[index].load.energy_mj if self._readings else None
        now = reading.load.energy_mj
        return 0 if before is None or now is None else max(now - before, 0)

    def _describe(self, readings: Sequence[Reading], ours: set[int]) -> None:
        present = [task for task in self._tasks.values() if task.status.phase is not Phase.EXITED]
        booked = {index for task in present for index in task.devices}
        # Until a task has been adopted, its processes would pass for foreign ones.
        unsettled = {index for task in present if not task.running for index in task.devices}
        seen = [
            device.foreign_mib if i in unsettled else _foreign_mib(readings[i], ours, i in booked)
            for i, device in enumerate(self._hardware.devices)
        ]
        # It takes two readings to move either way, so that a process on its way out is not news.
        lasts, self._foreign_mib = self._foreign_mib or seen, seen
        devices = tuple(
            replace(device, fault=reading.fault, foreign_mib=sorted((device.foreign_mib, a, b))[1])
            for device, reading, a, b in zip(
                self._hardware.devices, readings, lasts, seen, strict=True
            )
        )
        self._hardware = replace(self._hardware, devices=devices)


def _meter_host(meter: _Meter, pids: Sequence[int], lapse_s: float) -> None:
    stats = {pid: stat_fields(pid) for pid in pids}
    ticks = {pid: int(fields[11]) + int(fields[12]) for pid, fields in stats.items()}
    # The first reading has nothing to go by: an adopted job brings hours of ticks with it.
    spent = sum(max(n - meter.ticks.get(pid, 0), 0) for pid, n in ticks.items() if meter.ticks)
    meter.ticks = ticks
    meter.load = replace(
        meter.load,
        cpu_milli=round(1000 * spent / _TICKS_PER_S / lapse_s),
        memory_mib=sum(int(fields[21]) for fields in stats.values()) * _PAGE_BYTES >> 20,
    )


def _held_mib(reading: Reading, pids: Sequence[int]) -> int:
    return reading.memory.held_by(pids) if reading.memory else 0


def _share(reading: Reading, pids: Sequence[int]) -> float:
    """These processes' part of a card: by time or, while it idles, by memory."""
    if busy_milli := sum(reading.busy_milli.values()):
        return sum(reading.busy_milli.get(pid, 0) for pid in pids) / busy_milli
    held_mib = sum(reading.memory.held_mib.values()) if reading.memory else 0
    return _held_mib(reading, pids) / held_mib if held_mib else 0


def _busy_milli(reading: Reading, pids: Sequence[int]) -> int:
    return round(reading.load.busy_milli * _share(reading, pids))


def _foreign_mib(reading: Reading, ours: set[int], booked: bool) -> int:
    if reading.memory is None:
        return 0
    held = reading.memory.held_mib
    if not booked:
        mib = reading.memory.used_mib
    elif ours.isdisjoint(held):
        # From inside a container the driver's process ids mean nothing, and may be our own work.
        mib = sum(mib for pid, mib in held.items() if os.path.exists(f"/proc/{pid}"))
    else:
        mib = sum(mib for pid, mib in held.items() if pid not in ours)
    return round(mib / FOREIGN_STEP_MIB) * FOREIGN_STEP_MIB
