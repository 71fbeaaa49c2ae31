"""What a workload was measured to use, kept in a size that does not grow with time."""

from collections.abc import Mapping

from msgspec import Struct

from tidelane.model.reports import Load
from tidelane.model.shape import Shape

CPU_STEP_MILLI = 250
GPU_STEP_MILLI = 50


class Use(Struct, omit_defaults=True):
    """Each sample is of one member or replica, so the figures are per node, as requests are."""

    id: str
    name: str
    owner: str
    queue: str
    shape: Shape
    service: bool
    card_mib: int
    price: int
    """What it pays per GPU-hour, in micros."""
    members: int = 1
    measured_ns: int = 0
    idle_ns: int = 0
    """Of the time measured, how much has passed since any member was busy."""
    last_ns: int = 0
    cpu: dict[int, int] = {}
    """How many samples were at most so many milli, and more than a step below."""
    gpu: dict[int, int] = {}
    peak_memory_mib: int = 0
    peak_gpu_memory_mib: int | None = None
    ended: bool = False
    succeeded: bool = False
    cpu_price: int = 0
    """Per core-hour."""
    memory_price: int = 0
    """Per GiB-hour."""

    def add(self, load: Load, now_ns: int, max_gap_ns: int) -> None:
        passed_ns = now_ns - self.last_ns if 0 < now_ns - self.last_ns <= max_gap_ns else 0
        self.measured_ns += passed_ns
        self.idle_ns = 0 if load.busy else self.idle_ns + passed_ns
        self.last_ns = now_ns
        _count(self.cpu, load.cpu_milli, CPU_STEP_MILLI)
        self.peak_memory_mib = max(self.peak_memory_mib, load.memory_mib)
        if load.gpu_milli is not None:
            _count(self.gpu, load.gpu_milli, GPU_STEP_MILLI)
        if load.gpu_memory_mib is not None:
            self.peak_gpu_memory_mib = max(self.peak_gpu_memory_mib or 0, load.gpu_memory_mib)


def percentile(counts: Mapping[int, int], percent: int) -> int:
    wanted, seen = sum(counts.values()) * percent, 0
    for value in sorted(counts):
        seen += counts[value] * 100
        if seen >= wanted:
            return value
    return 0


def round_up(amount: int, step: int) -> int:
    return -(-amount // step) * step


def _count(counts: dict[int, int], value: int, step: int) -> None:
    bucket = round_up(value, step)
    counts[bucket] = counts.get(bucket, 0) + 1
