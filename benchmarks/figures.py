"""Printing what a benchmark measured."""

import os
import platform
from collections.abc import Sequence

import numpy as np


def heading(title: str) -> None:
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(f"\n{title} ({cores} cores, load {load:.1f}, Python {platform.python_version()})")


def row(name: str, value: str) -> None:
    print(f"  {name:58}{value}", flush=True)


def latencies(name: str, seconds: Sequence[float]) -> None:
    p50, p99 = np.percentile(seconds, [50, 99]) * 1000
    row(name, f"p50 {p50:.2f} ms, p99 {p99:.2f} ms (n={len(seconds)})")
