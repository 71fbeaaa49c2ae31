"""The demo's day, played live and then simulated."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import heading, row
from benchmarks.week import scenario_of
from tidelane.demo import scene
from tidelane.sim.runs import simulate

SECONDS = 50
LEAD_IN_S = 10
"""The live demo lets everything start before its first request."""


def simulated(folder):
    hardware, day = scene.demo_hardware(), scene.AZURE_DAY
    times_s = [LEAD_IN_S + SECONDS * time_s / day.times_s[-1] for time_s in day.times_s]
    points = [(0, day.values[0]), *zip(times_s, day.values, strict=True)]
    Path(folder, "day.csv").write_text("".join(f"{t},{value}\n" for t, value in points))
    peak = hardware.peak_requests_per_s * scene.REQUEST_S / scene.CONCURRENCY
    traffic = {"traffic": f"{folder}/day.csv", "peak_replicas": peak}
    facts = {
        "service": {"start": "1s", "request": f"{scene.REQUEST_S}s", **traffic},
        "job": {"start": "1s", "duration": "1h", "checkpoint_every": "1s"},
    }
    node = {"gpu": f"H100:{hardware.gpus}", "gpu_memory": f"{hardware.card_mib}MiB"}
    scenario = scenario_of(
        {"type": "node", "name": "demo", **node},
        {"type": "simulation", "until": f"{LEAD_IN_S + SECONDS}s", "warm_up": f"{LEAD_IN_S}s"},
        *({**spec, "simulate": facts[spec["type"]]} for spec in scene.specs(Path(folder))),
    )
    return simulate(scenario).goodput


def main():
    heading(f"Goodput of the demo's day, on {scene.demo_hardware().words}")
    command = [sys.executable, "-m", "tidelane", "demo", f"--seconds={SECONDS}", "--json"]
    live = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    row("live", f"{live['busy_share']:.1%}")
    with TemporaryDirectory() as folder:
        row("simulated", f"{simulated(folder):.1%}")


if __name__ == "__main__":
    main()
