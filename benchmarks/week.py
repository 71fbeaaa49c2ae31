"""Weeks in the simulator, and a job trace of months.

With no argument it prints the tables of docs/simulator.md: `many`, and then `single`.
`many [MODE]` plays the week of 36 models, as it is and with harder jobs, and `single [MODE]` the
three weeks of one service. `others` plays other traffic and jobs, and `sweep` tries `evict` at many
settings on the bursty week. `speed` times the week of 36 models, `growth [HOURS]` ten times as
many, and `philly` that trace.
"""

import os
import sys
import time
from bisect import bisect_left
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.figures import heading, row
from tidelane.accounting.loss import CAUSES
from tidelane.formats.job_traces import read_job_trace
from tidelane.formats.spec_files import to_yaml
from tidelane.formats.traffic import Series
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
BUSY_MODELS = [
    ("flagship", 8, 12, "servegen_m-mid.csv", 9, "8m", "60GiB"),
    ("coder", 4, 16, "azure2024_code_hourly.csv", 12, "4m", "35GiB"),
    ("chat", 2, 32, "burstgpt_week1_tokens.csv", 24, "3m", "32GiB"),
    ("small", 1, 40, "servegen_m-small.csv", 32, "90s", "16GiB"),
]
"""Name, GPUs of a replica, most replicas, traffic, replicas at its peak, cold start and state."""
QUIET_PEAKS = [2] * 8 + [1] * 8 + [0.5] * 8 + [0.25] * 8
FIGURES = ("Goodput", "Unserved", "Gangs' share of training")
LATE = "Waits over 5 s, in the worst quiet model"
HARDER_JOBS = {
    "Every job offloads at once": {},
    "Steps of 10 s": {"job_defaults": {"offload": "torch", "simulate": {"step": "10s"}}},
    "Half cannot offload": {"jobs_without_offload": "50%"},
}


def scenario_of(*specs):
    with TemporaryDirectory() as folder:
        Path(folder, "scenario.yaml").write_text(to_yaml(specs))
        return read_scenario([Path(folder)])


def data(name):
    return str(Path(os.environ["TIDELANE_REFERENCE"], "data", name).absolute())


def week(name, **settings):
    traffic = {"traffic": data(f"traffic/{TRAFFIC.get(name, name)}"), "peak_replicas": 200}
    replica = {"gpu": 1, "gpu_memory": "40GiB", "offload": "vllm"}
    return scenario_of(
        *_cluster(32, **settings),
        {"type": "service", "name": "chat", "replicas": "1..256", **replica, "simulate": traffic},
    )


def many_models(nodes=32, quiet_peaks=QUIET_PEAKS, **settings):
    busy = [
        {"name": name, "gpu": gpus, "replicas": f"1..{most}"}
        | {"simulate": _facts(traffic, peak, start, state)}
        for name, gpus, most, traffic, peak, start, state in BUSY_MODELS
    ]
    quiet = [
        {"name": f"tail-{n:02}", "gpu": 1, "gpu_memory": "20GiB", "replicas": "0..4"}
        | {"simulate": _facts(f"servegen_clients/{n:02}.csv", peak, "90s", "16GiB", request="10s")}
        for n, peak in enumerate(quiet_peaks)
    ]
    return scenario_of(
        *_cluster(nodes, **settings),
        *({"type": "service", "offload": "vllm", **model} for model in busy + quiet),
    )


def _facts(traffic, peak, start, state, **more):
    path = data(f"traffic/{traffic}")
    return {"traffic": path, "peak_replicas": peak, "start": start, "state": state, **more}


def _cluster(nodes, **settings):
    node = {"name": "dgx", "count": nodes, "gpu": "H100:8", "cpu": 128, "memory": "2TiB"}
    jobs = {"jobs": data("jobs/itp_cluster04.csv"), "job_defaults": {"offload": "torch"}}
    span = {"until": "7d", "warm_up": "1d"}
    return {"type": "node", **node}, {"type": "simulation", **span, **jobs, **settings}


def multiplied(scenario, times):
    """So many of each service and job. Each copy's traffic begins 7 hours later in its series."""
    arrivals = [
        each._replace(name=f"{each.name}-{n}", spec=revised(each.spec, name=f"{each.name}-{n}"))
        for each in scenario.arrivals
        for n in range(times)
    ]
    traffic = {
        f"{name}-{n}": each._replace(series=_rotated(each.series, n * 7 * 3600))
        for name, each in scenario.traffic.items()
        for n in range(times)
    }
    return replace(scenario, arrivals=arrivals, traffic=traffic)


def _rotated(series, by_s):
    first = bisect_left(series.times_s, by_s)
    return Series(series.times_s, (*series.values[first:], *series.values[:first]))


def with_service(scenario, **fields):
    arrivals = [
        each._replace(spec=revised(each.spec, **fields)) if each.name == "chat" else each
        for each in scenario.arrivals
    ]
    return replace(scenario, arrivals=arrivals)


def table(*heads):
    print()
    cells(*heads)
    print("|---" * len(heads) + "|")


def cells(*values):
    print(f"| {' | '.join(values)} |", flush=True)


def figures(result):
    shown = [f"{result.goodput:.1%}", f"{result.unserved:.3%}", f"{result.gang_share:.0%}"]
    late = [waits.over_5s for waits in result.request_waits.values()]
    return [*shown, f"{max(late):.2%}"] if late else shown


def many(*modes):
    table("Jobs", "Mode", *FIGURES, LATE)
    plain = {}
    for jobs, settings in HARDER_JOBS.items():
        for mode in map(Mode, modes or reversed(Mode)):
            # Without offloads, neither steps nor the ability to offload make a difference.
            if mode is Mode.TIDAL or not settings:
                result = simulate(many_models(**settings), mode)
                plain.setdefault(mode, result)
                cells(jobs if mode is Mode.TIDAL else "Any", f"`{mode}`", *figures(result))
    table("Loss", *(f"`{mode}`" for mode in plain))
    for name, words in CAUSES.items():
        cells(words.title.capitalize(), *(f"{getattr(r.loss, name):.1%}" for r in plain.values()))


def single(*modes):
    table("Traffic", "Mode", *FIGURES)
    for name in TRAFFIC:
        for mode in map(Mode, modes or reversed(Mode)):
            cells(name, f"`{mode}`", *figures(simulate(week(name), mode)))


def sweep():
    table("`max_unserved`", "`idle_timeout`", *FIGURES)
    for unserved, idle in EVICT_SETTINGS:
        scenario = with_service(week("BurstGPT"), max_unserved=unserved, idle_timeout=idle)
        cells(unserved, idle, *figures(simulate(scenario, Mode.EVICT)))


def cpu_s(scenario):
    began_s = time.process_time()
    simulate(scenario)
    return time.process_time() - began_s


def speed():
    row("The week of 36 models", f"{cpu_s(many_models()):.0f} s of CPU time")


def growth(hours="12"):
    span = {"until": f"{hours}h", "warm_up": "0s"}
    one_s, ten_s = (cpu_s(multiplied(many_models(32 * n, **span), n)) for n in (1, 10))
    row(f"36 models on 256 GPUs, for {hours} hours", f"{one_s:.1f} s of CPU time")
    row("Ten times the models, jobs and GPUs", f"{ten_s:.1f} s, {ten_s / one_s:.1f} times as much")


def philly():
    began_s = time.perf_counter()
    nodes = {"type": "node", "name": "v100", "count": 64, "gpu": "V100:8"}
    result = simulate(scenario_of(nodes, {"type": "simulation", "jobs": data("jobs/philly.csv")}))
    took_s = time.perf_counter() - began_s
    row("Philly on 512 GPUs", f"{result.events['finished']} jobs finished in {took_s:.0f} s")


@contextmanager
def _week_of_jobs(trace, number):
    rows = (
        f"{job.submit_s % WEEK_S},{job.duration_s},{job.gpus}\n"
        for job in read_job_trace(Path(data(f"jobs/{trace}")))
        if job.submit_s // WEEK_S == number
    )
    with TemporaryDirectory() as folder:
        Path(folder, "jobs.csv").write_text("submit,duration,gpus\n" + "".join(rows))
        yield f"{folder}/jobs.csv"


def others():
    table("Traffic", "Jobs", *FIGURES, LATE)
    for traffic, trace, number in OTHERS:
        with _week_of_jobs(trace, number) as jobs:
            scenarios = {
                "36 models, the quiet peaks reversed": many_models(
                    32, QUIET_PEAKS[::-1], jobs=jobs
                ),
                traffic: week(traffic, jobs=jobs),
            }
        for name, scenario in scenarios.items():
            cells(name, f"{trace}, week {number + 1}", *figures(simulate(scenario)))


def main(what="", *arguments):
    heading("Simulated")
    parts = {part.__name__: part for part in (many, single, others, sweep, speed, growth, philly)}
    for part in [parts[what]] if what else (many, single):
        part(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
