"""The reference week in the simulator, and a job trace of months.

With no argument it plays the three weeks in `tidal` mode. `compare` adds the other modes,
`sweep` tries `evict` at many settings on the bursty week, `others` plays other traffic and jobs,
and `philly` replays that trace.
"""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import heading, row
from tidelane.formats.job_traces import read_job_trace
from tidelane.formats.spec_files import to_yaml
from tidelane.model.specs.parsing import revised
from tidelane.sim.modes import Mode
from tidelane.sim.runs import simulate
from tidelane.sim.scenario import read_scenario

TRAFFIC = {
    "Azure": "azure2024_code_hourly.csv",
    "ServeGen": "servegen_m-small.csv",
    "BurstGPT": "burstgpt_week1_tokens.csv",
}
OTHERS = [
    ("burstgpt_all_hourly.csv", "itp_cluster04.csv", 2),
    ("burstgpt_conv_hourly.csv", "philly.csv", 3),
]
"""Traffic, a job trace, and a week of it, from 0, that offers more work than the GPUs can do."""
WEEK_S = 7 * 86_400
EVICT_SETTINGS = [("10%", "10m"), ("10%", "20m"), ("10%", "40m"), ("10%", "1h"), ("1%", "5m")]


def scenario_of(*specs):
    with TemporaryDirectory() as folder:
        Path(folder, "scenario.yaml").write_text(to_yaml(specs))
        return read_scenario([Path(folder)])


def data(name):
    return str(Path(os.environ["TIDELANE_REFERENCE"], "data", name).absolute())


def week(name, trace=None):
    traffic = {"traffic": data(f"traffic/{TRAFFIC.get(name, name)}"), "peak_replicas": 200}
    replica = {"gpu": 1, "gpu_memory": "40GiB", "offload": "vllm"}
    jobs = {"jobs": trace or data("jobs/itp_cluster04.csv"), "job_defaults": {"offload": "torch"}}
    return scenario_of(
        {"type": "node", "name": "dgx", "count": 32, "gpu": "H100:8", "cpu": 128, "memory": "2TiB"},
        {"type": "service", "name": "chat", "replicas": "1..256", **replica, "simulate": traffic},
        {"type": "simulation", "until": "7d", "warm_up": "1d", **jobs},
    )


def with_service(scenario, **fields):
    arrivals = [
        each._replace(spec=revised(each.spec, **fields)) if each.name == "chat" else each
        for each in scenario.arrivals
    ]
    return replace(scenario, arrivals=arrivals)


def play(name, scenario, mode):
    began_s = time.perf_counter()
    result = simulate(scenario, mode)
    row(
        name,
        f"goodput {result.goodput:.2%}, unserved {result.unserved:.3%}, "
        f"lost {result.lost_gpu_hours:.0f} GPU-h, gangs {result.gang_share:.0%}, "
        f"{time.perf_counter() - began_s:.0f} s",
    )


def philly():
    began_s = time.perf_counter()
    nodes = {"type": "node", "name": "v100", "count": 64, "gpu": "V100:8"}
    result = simulate(scenario_of(nodes, {"type": "simulation", "jobs": data("jobs/philly.csv")}))
    took_s = time.perf_counter() - began_s
    row("Philly on 512 GPUs", f"{result.events['finished']} jobs finished in {took_s:.0f} s")


def others():
    for traffic, trace, number in OTHERS:
        rows = (
            f"{job.submit_s % WEEK_S},{job.duration_s},{job.gpus}\n"
            for job in read_job_trace(Path(data(f"jobs/{trace}")))
            if job.submit_s // WEEK_S == number
        )
        with TemporaryDirectory() as folder:
            Path(folder, "jobs.csv").write_text("submit,duration,gpus\n" + "".join(rows))
            play(f"{traffic}, {trace}", week(traffic, f"{folder}/jobs.csv"), Mode.TIDAL)


def main(what="tidal"):
    heading("Simulated")
    if what == "philly":
        philly()
    elif what == "others":
        others()
    elif what == "sweep":
        for unserved, idle in EVICT_SETTINGS:
            scenario = with_service(week("BurstGPT"), max_unserved=unserved, idle_timeout=idle)
            play(f"evict, max_unserved {unserved}, idle_timeout {idle}", scenario, Mode.EVICT)
    else:
        for name in TRAFFIC:
            for mode in Mode if what == "compare" else [Mode(what)]:
                play(f"{name}, {mode}", week(name), mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
