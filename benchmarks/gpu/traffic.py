"""Requests of about 200 ms at a trace's real arrival times, beside a trainer."""

import csv
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.figures import heading, latencies, row
from benchmarks.gpu.rig import PATIENCE_S, Rig
from harness.live import until

BUSY = 0.3


def arrivals(trace: Path, seconds: float, request_s: float) -> list[float]:
    """From the start of the trace, thinned at random so that they fill 30% of the time."""
    with trace.open(newline="", encoding="utf-8-sig") as file:
        stamps = [datetime.fromisoformat(line["TIMESTAMP"]) for line in csv.DictReader(file)]
    times = [at for stamp in stamps if (at := (stamp - stamps[0]).total_seconds()) < seconds]
    return sorted(
        random.Random(0).sample(times, min(round(BUSY * seconds / request_s), len(times)))
    )


def traffic(rig: Rig, trace: Path, seconds: float) -> None:
    url = rig.service(gpu_memory=rig.share(0.15), queue_timeout="10m") + "/long"
    request_s = median(rig.ask(url)["worked_s"] for _ in range(5))
    times, p99s = arrivals(trace, seconds, request_s), {}
    heading(f"{len(times)} requests of {request_s * 1000:.0f} ms in {seconds:g} s")

    def play(name: str, steps: Callable[[], list[float]], step_s: float) -> None:
        began = time.monotonic()
        with ThreadPoolExecutor(512) as pool:
            answers = []
            for at in times:
                time.sleep(max(began + at - time.monotonic(), 0))
                answers.append(pool.submit(rig.ask, url))
            time.sleep(max(began + seconds - time.monotonic(), 0))
        ended, waits = time.monotonic(), [answer.result()["returned"] for answer in answers]
        useful_s = len(times) * request_s + step_s * sum(began < at < ended for at in steps())
        p99s[name] = np.percentile(waits, 99)
        latencies(name, waits)
        row("  p99 over that of alone (target: 1.1)", f"{p99s[name] / p99s['alone']:.2f}")
        row("  GPU usefully busy (target: 85%)", f"{useful_s / (ended - began):.0%}")

    play("alone", list, 0)
    rival, log = rig.outside("train", "--batch=96"), rig.folder / "outside"
    try:
        ends = until(lambda: len(ends := rig.steps(log)) > 60 and ends[20:], PATIENCE_S)
        step_s = (ends[-1] - ends[0]) / (len(ends) - 1)
        play("plain time-slicing", lambda: rig.steps(log), step_s)
    finally:
        rival.kill()
        rival.wait()
    rig.trainer("--batch=96", gpu_memory=rig.share(0.75), offload="torch")
    play("Tidelane", rig.steps, step_s)
