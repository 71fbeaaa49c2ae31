"""Requests of about 200 ms beside a trainer, at a trace's arrival times or at random ones."""

import csv
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from statistics import median

import numpy as np

from tidelane.doctor import handovers, programs, rig
from tidelane.doctor.check import Context
from tidelane.model.errors import TidelaneError

BUSY = 0.3


def arrivals(trace: Path | None, seconds: float, request_s: float) -> list[float]:
    """Enough to fill 30% of the time. A trace is played from its start, thinned at random."""
    chance, count = random.Random(0), max(round(BUSY * seconds / request_s), 1)
    if not trace:
        return sorted(chance.uniform(0, seconds) for _ in range(count))
    with trace.open(newline="", encoding="utf-8-sig") as file:
        stamps = [datetime.fromisoformat(line["TIMESTAMP"]) for line in csv.DictReader(file)]
    times = [at for stamp in stamps if (at := (stamp - stamps[0]).total_seconds()) < seconds]
    return sorted(chance.sample(times, min(count, len(times))))


def traffic(context: Context, trace: Path | None, seconds: float) -> None:
    with rig.start(context) as cluster:
        url = handovers.start_small_replica(cluster, queue_timeout="10m") + "/long"
        request_s = median(cluster.ask(url).worked_s for _ in range(5))
        times, p99s = arrivals(trace, seconds, request_s), []
        context.note(
            f"{len(times)} requests of {request_s * 1000:.0f} ms fill "
            f"{len(times) * request_s / seconds:.0%} of {seconds:g} s, "
            + (f"at the times of {trace.name}" if trace else "at random times (Poisson)")
        )

        def play(name: str, step_s: float, target: str = "") -> None:
            began = time.monotonic()
            with ThreadPoolExecutor(512) as pool:
                answers = []
                for at in times:
                    time.sleep(max(began + at - time.monotonic(), 0))
                    answers.append(pool.submit(cluster.ask, url))
                time.sleep(max(began + seconds - time.monotonic(), 0))
            ended, waits = time.monotonic(), [answer.result().returned for answer in answers]
            steps = sum(began < at < ended for at in cluster.steps())
            busy = (len(times) * request_s + step_s * steps) / (ended - began)
            p99s.append(np.percentile(waits, 99))
            context.note(f"{name}: answered in {handovers.spread(waits)}")
            context.note(
                f"{name}: {p99s[-1] / p99s[0]:.2f} times solo p99, {busy:.0%} busy", target
            )

        play("Baseline, alone", 0)
        train = ("transformer", "train", f"--batch={cluster.batch_size(96)}")
        command, env = programs.command(context, *train), os.environ | programs.ENV
        with subprocess.Popen(command, env=env, cwd=context.folder) as rival:
            try:
                cluster.until(lambda: len(cluster.steps()) > 60 or rival.poll() is not None)
                if rival.poll() is not None:
                    raise TidelaneError(f"The trainer ended with code {rival.returncode}.")
                ends = cluster.steps()[20:]
                step_s = (ends[-1] - ends[0]) / (len(ends) - 1)
                play("Baseline, plain time-slicing", step_s)
            finally:
                rival.kill()
        cluster.train(*train, gpu_memory=cluster.share(handovers.LARGE_SHARE), offload="torch")
        play("Tidelane", step_s, "1.1 times, 85% busy")
