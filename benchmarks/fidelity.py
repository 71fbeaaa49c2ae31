"""A scene played live, with real processes, and then simulated.

`fleet [SECONDS]`, the default, has twelve services with bursts of their own and a queue of jobs on
four emulated GPUs. `demo [SECONDS]` is the demo's day.
"""

import asyncio
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.figures import heading, row
from benchmarks.week import scenario_of
from tidelane.demo import scene
from tidelane.demo.figures import measure
from tidelane.demo.performance import perform
from tidelane.formats.traffic import Series
from tidelane.model.units import GIB
from tidelane.sim.runs import simulate

LEAD_IN_S = 10
"""Live, everything may start before the first request."""
EMULATED_COSTS = {"pause": "1ms", "wake": "20ms"}
"""A process on the CPU stops at once, and has no memory to copy."""
JOB_STEP_S = 0.05
MODELS = [(60, 0.75), (40, 0.5), *[(20, 0.25)] * 4, *[(10, 0.125)] * 6]
"""Each one's GiB, and the replicas that its bursts need on average."""
TOKENS, REQUEST_S, CONCURRENCY = 100, 0.5, 4
SLOTS, BURSTS = 24, 2


def fleet_scene(folder, seconds):
    hardware, random = scene.DemoHardware(), np.random.default_rng(0)
    # The simulator sees demand every 5 s, so a full run keeps its bursts and time-outs above that.
    scaling = {"concurrency": CONCURRENCY, "idle_timeout": f"{max(seconds / SLOTS, 2):.0f}s"}
    specs, callers = [], []
    for number, (gib, peak) in enumerate(MODELS):
        name, busy = f"model-{number}", np.zeros(SLOTS + 1)
        for start in random.choice(SLOTS - 2, BURSTS, replace=False):
            busy[start + 1 : start + 1 + random.integers(2, 5)] = 1
        specs.append(scene.service(hardware, name, gib * GIB, "0..2") | scaling)
        series = Series(tuple(map(float, range(SLOTS + 1))), tuple(busy.tolist()))
        callers.append(scene.Callers(name, series, peak * CONCURRENCY / REQUEST_S, TOKENS))
    # Twice the work that the GPUs could do, so that some always waits.
    for number in range(24):
        steps = max(round(random.uniform(0.2, 0.5) * seconds / JOB_STEP_S), 200)
        mib = int(random.choice([30, 70])) * GIB
        specs.append(scene.trainer(hardware, f"job-{number}", mib, f"--steps={steps}"))
    return scene.Scene([{"workdir": str(folder), **spec} for spec in specs], callers)


def simulated(played_scene, hardware, seconds, folder, record):
    """Of the live run, it is told only how long one request takes."""
    request_s = median(work.ended - work.began for work in record.played.work)
    facts = {}
    for name, series, peak_per_s, _ in played_scene.callers:
        times_s = [LEAD_IN_S + seconds * at_s / series.times_s[-1] for at_s in series.times_s]
        in_hand = np.array(series.values) / max(series.values) * peak_per_s * request_s
        points = [(0, 0), (LEAD_IN_S - 0.001, 0), *zip(times_s, in_hand, strict=True)]
        (path := folder / f"{name}.csv").write_text("".join(f"{t},{n}\n" for t, n in points))
        facts[name] = {"traffic": str(path), "request": f"{request_s * 1000:.0f}ms"}
    for job in played_scene.of_type("job"):
        steps = next((int(f[8:]) for f in job["run"] if f.startswith("--steps=")), 100_000)
        # The trainer saves when it is stopped, so an eviction loses nothing.
        facts[job["name"]] = {"duration": f"{steps * JOB_STEP_S:.0f}s", "checkpoint_every": "1s"}
    node = {"gpu": f"H100:{hardware.gpus}", "gpu_memory": f"{hardware.card_mib}MiB"}
    span = {"until": f"{LEAD_IN_S + seconds:g}s", "warm_up": f"{LEAD_IN_S}s"}
    common = {"start": "1s"} if hardware.real else {"start": "1s", "state": "1MiB"}
    return simulate(
        scenario_of(
            {"type": "node", "name": "demo", **node},
            {"type": "simulation", **span, "costs": {} if hardware.real else EMULATED_COSTS},
            *(
                {**spec, "simulate": common | facts[spec["name"]]}
                for spec in played_scene.of_type("job") + played_scene.of_type("service")
            ),
        )
    )


async def _watch_nothing(*_):
    await asyncio.Event().wait()


def compare(what, seconds, folder):
    """The live figures, and the simulator's result."""
    if what == "fleet":
        hardware, played_scene = scene.DemoHardware(), fleet_scene(folder, seconds)
    else:
        hardware, played_scene = scene.demo_hardware(), scene.demo_scene(folder, scene.AZURE_DAY)
    record = perform(played_scene, hardware, seconds, folder, _watch_nothing)
    live = measure(what, hardware, played_scene, record)
    return live, simulated(played_scene, hardware, seconds, folder, record)


def main(what="fleet", seconds="240"):
    heading(f"Goodput of the {what} scene")
    with TemporaryDirectory() as folder:
        live, result = compare(what, float(seconds), Path(folder))
    row(f"live, on {'emulated' if live.emulated else 'real'} GPUs", f"{live.goodput:.1%}")
    row("simulated", f"{result.goodput:.1%}")
    row("requests, and those that failed", f"{live.requests}, {live.failed_requests}")
    row("their time at p50 and p99", f"{live.latency_p50_ms:.0f} ms, {live.latency_p99_ms:.0f} ms")
    row(
        "offloads of jobs, live and simulated",
        f"{live.offloads}, {result.events.get('offloaded', 0)}",
    )
    row("training steps, and those lost", f"{live.training_steps}, {live.lost_steps}")


if __name__ == "__main__":
    main(*sys.argv[1:])
