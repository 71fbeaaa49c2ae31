"""Polling a queue of 10,000 jobs from the command line, on tuned Slurm and on Tidelane.

Each job is submitted on its own and on hold, so that no array folds them into one line. Needs root
and `testbeds/slurm/install`. `python -m benchmarks.squeue tidelane` needs neither.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figures import heading, row
from benchmarks.slurm import CALLERS, NODES, TUNED
from harness.live import Live
from harness.slurm import Slurm
from harness.slurm_commands import LoginNode

JOBS = 10_000
ROUNDS = 9
SBATCH = ("sbatch", "--parsable", "--hold", "--gres=gpu:1", "--time=10", "--wrap=true")


def measure(title: str, call) -> None:
    with ThreadPoolExecutor(CALLERS) as callers:
        ids = list(callers.map(lambda _: call(*SBATCH).stdout.strip(), range(JOBS)))
    heading(title)
    for name, command, lines in (
        (f"squeue, {JOBS:,} lines", ("squeue", "--noheader"), JOBS),
        ("squeue of one job among them", ("squeue", "--noheader", f"--jobs={ids[0]}"), 1),
    ):
        took_ms = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            answer = call(*command).stdout
            took_ms.append((time.perf_counter() - began) * 1000)
            assert answer.count("\n") == lines
        row(name, f"p50 {statistics.median(took_ms):.0f} ms (most {max(took_ms):.0f}, n={ROUNDS})")


def tuned() -> None:
    with Slurm(NODES, settings=(*TUNED, f"MaxJobCount={2 * JOBS}")) as slurm:
        measure("Slurm, tuned", slurm.run)


def tidelane() -> None:
    with tempfile.TemporaryDirectory() as folder, Live(folder) as live:
        measure("Tidelane", LoginNode(live.up("H100:8", gateway=False)).call)


if __name__ == "__main__":
    for system in sys.argv[1:] or ("tuned", "tidelane"):
        {"tuned": tuned, "tidelane": tidelane}[system]()
