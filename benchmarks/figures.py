"""Printing what a benchmark measured."""

import os
import platform
import time
from collections.abc import Sequence
from timeit import timeit

import numpy as np


def heading(title: str) -> None:
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    machine = f"{cores} cores, load {load:.1f}, Python {platform.python_version()}"
    print(f"\n{title} ({machine}, yardstick {yardstick_ms():.0f} ms)")


def yardstick_ms() -> float:
    """How fast Python is just now. On shared cores that can change threefold within minutes."""
    return timeit("sum(n * n for n in range(100_000))", timer=time.process_time, number=10) * 100


def row(name: str, value: str) -> None:
    print(f"  {name:58}{value}", flush=True)


def latencies(name: str, seconds: Sequence[float]) -> None:
    p50, p99 = np.percentile(seconds, [50, 99]) * 1000
    row(name, f"p50 {p50:.2f} ms, p99 {p99:.2f} ms (n={len(seconds)})")
