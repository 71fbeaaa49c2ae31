"""What the account of idle time and the timeline of GPUs cost a server, in CPU time.

The fleet is that of `benchmarks.scheduler`, with services on a quarter of its GPUs.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Iterator
from statistics import median

import numpy as np

from benchmarks.figures import heading, row
from benchmarks.scheduler import Fleet
from tidelane.server.monitoring.gpu_sampler import GpuSample, GpuSampler
from tidelane.server.monitoring.gpu_timeline import GpuTimeline
from tidelane.server.monitoring.idle_time import IdleTime

SERVICES, PASSES, STEPS, ENDINGS_PER_STEP = 36, 9, 300, 5


def stretches_s(work: Iterator[None]) -> list[float]:
    """The CPU time between the points at which it lets the scheduler in."""
    marks = [time.thread_time(), *(time.thread_time() for _ in work), time.thread_time()]
    return np.diff(marks).tolist()


def passes(fleet: Fleet) -> None:
    state, sampler = fleet.engine.state, GpuSampler({}, lambda _: 0, lambda *_: None)
    sampling, accounting = [], []
    for _ in range(PASSES):
        sample = GpuSample()
        sampling.append(stretches_s(sampler.walk(state, sample)))
        accounting.append(stretches_s(IdleTime(sample, sampler.working).walk(state)))
    for name, runs in (("sampling the GPUs", sampling), ("the causes of idle time", accounting)):
        total_ms, longest_ms = (median(map(of, runs)) * 1000 for of in (sum, max))
        row(f"a pass: {name}", f"{total_ms:.1f} ms, at most {longest_ms:.2f} ms at once")


def steps(fleet: Fleet) -> None:
    timeline = GpuTimeline(fleet.engine, fleet.journal.database)
    spent_s: dict[bool, list[float]] = {False: [], True: []}
    for recording in [False, True] * STEPS:
        events = fleet.endings(ENDINGS_PER_STEP) + [fleet.job() for _ in range(ENDINGS_PER_STEP)]
        fleet.journal.projections += [timeline.project] * recording
        began_s = time.thread_time()
        fleet.step(events)
        spent_s[recording].append(time.thread_time() - began_s)
        if recording:
            fleet.journal.projections.pop()
    without_ms, with_ms = (median(spent_s[recording]) * 1000 for recording in (False, True))
    row(f"a step and commit in which {ENDINGS_PER_STEP} jobs end and start", f"{without_ms:.2f} ms")
    row("the same with the timeline", f"{with_ms:.2f} ms ({with_ms / without_ms - 1:+.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    nodes = parser.parse_args().nodes
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(nodes, folder)
        gc.freeze()
        heading(f"On {nodes:,} nodes")
        fleet.step([])
        steps(fleet)
        size = {"replicas": max(2 * nodes // SERVICES, 1), "gpu": 1, "gpu_memory": "40GiB"}
        for number in range(SERVICES):
            service = {"type": "service", "name": f"model-{number}", "run": "serve"}
            fleet.step([fleet.apply(service | size)])
        for _ in range(5):
            fleet.step([])
        passes(fleet)


if __name__ == "__main__":
    main()
