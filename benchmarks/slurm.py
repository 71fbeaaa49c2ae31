"""Preemption and job throughput: Slurm as installed, Slurm tuned, and Tidelane inside that Slurm.

Every job is the same shell line, which appends the time to a file. Needs root and
`testbeds/slurm/install`. Slurm as installed holds a victim back for minutes, so name the systems
to leave it out: `python -m benchmarks.slurm tuned tidelane`.
"""

import http.client
import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.figures import heading, row
from harness.live import Live, until
from harness.slurm import Slurm, add_pool
from harness.slurm_commands import LoginNode

NODES = 2
QUEUED = 10
ROUNDS = 5
JOBS = 160
CALLERS = 4
TUNED = (
    "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
    "KillWait=1",
)
"""With `cred_expire=5`, the least that Slurm allows."""
WAYS = ("command line", "API")


class OnSlurm:
    def __init__(self, slurm: Slurm) -> None:
        self._slurm, (self._port, self._headers) = slurm, slurm.rest_api()

    def submit(self, way, line, gpus, urgent=False, pinned=False, copies=1) -> None:
        partition = "infer" if urgent else "train"
        if way == "command line":
            options = [f"--partition={partition}", f"--gres=gpu:{gpus}", *["-wn1"] * pinned]
            if urgent:  # srun starts sooner than a batch job does.
                self._slurm.run("srun", *options, "sh", "-c", line)
            else:
                options += [f"--array=1-{copies}"] * (copies > 1)
                self._slurm.run("sbatch", *options, "--output=/dev/null", f"--wrap={line}")
            return
        job = {
            "partition": partition,
            "gres": f"gres:gpu:{gpus}",
            "environment": {"PATH": "/usr/bin:/bin"},
            "current_working_directory": "/",
            "standard_output": "/dev/null",
            **({"nodelist": "n1"} if pinned else {}),
            **({"array": f"1-{copies}"} if copies > 1 else {}),
        }
        body = json.dumps({"job": job, "script": f"#!/bin/sh\n{line}\n"})
        connection = http.client.HTTPConnection("127.0.0.1", self._port)
        headers = {**self._headers, "Content-Type": "application/json"}
        connection.request("POST", "/slurm/v0.0.38/job/submit", body, headers)
        answer = json.load(connection.getresponse())
        connection.close()
        assert not answer["errors"], answer

    def clear(self) -> None:
        self._slurm.clear()


class OnTidelane:
    def __init__(self, live: Live) -> None:
        self._login, self._client = LoginNode(live), live.client

    def submit(self, way, line, gpus, urgent=False, pinned=False, copies=1) -> None:
        selector = {"slurm-node": "n1"} if pinned else {}
        if way == "command line":
            options = [f"--gres=gpu:{gpus}", f"--priority={int(urgent)}", "--output=/dev/null"]
            options += ["--selector=slurm-node=n1"] * pinned + [f"--array=1-{copies}"] * (
                copies > 1
            )
            self._login.call("sbatch", *options, f"--wrap={line}")
        else:
            job = {"name": "job", "run": line, "gpu": gpus, "priority": int(urgent)}
            self._client.submit(
                {**job, "selector": selector, "array": copies if copies > 1 else None}
            )

    def clear(self) -> None:
        for workload in reversed(self._client.workloads()):
            self._client.cancel(workload.id)
        until(lambda: not self._client.workloads())


class Stamps:
    """A file of the times at which jobs ran their first instruction."""

    def __init__(self, folder: str) -> None:
        self._path = Path(tempfile.mkstemp(dir=folder)[1])
        self.line = f"date +%s.%N >>{self._path}"

    def nth(self, count: int) -> float:
        until(lambda: len(self._path.read_text().split()) >= count, within=400)
        return sorted(map(float, self._path.read_text().split()))[count - 1]


def preempt(system, way: str, queued: int, folder: str, await_victim: bool) -> tuple[float, float]:
    """From the call to the urgent job's start, and to the victim's second start."""
    victim, urgent = Stamps(folder), Stamps(folder)
    system.submit("API", f"{victim.line}; exec sleep 600", 8, pinned=True)
    victim.nth(1)
    for _ in range(queued):
        system.submit("API", "true", 8, pinned=True)
    time.sleep(0.2 + random.random())  # Slurm schedules on a beat, so come at any moment of it.
    called = time.time()
    system.submit(way, urgent.line, 8, urgent=True, pinned=True)
    delays = urgent.nth(1) - called, victim.nth(2) - called if await_victim else 0
    system.clear()
    return delays


def rate(system, way: str, folder: str, copies: int) -> float:
    stamps, began = Stamps(folder), time.time()
    calls = JOBS // copies
    with ThreadPoolExecutor(CALLERS) as callers:
        list(callers.map(lambda _: system.submit(way, stamps.line, 1, copies=copies), range(calls)))
    took_s = stamps.nth(JOBS) - began
    system.clear()
    return JOBS / took_s


def measure(title: str, system, folder: str, victim_rounds: int) -> None:
    def summary(seconds: list[float]) -> str:
        middle, least, most = (f(seconds) * 1000 for f in (statistics.median, min, max))
        return f"p50 {middle:,.0f} ms ({least:,.0f} to {most:,.0f}, n={len(seconds)})"

    heading(title)
    for way in WAYS:
        rounds = [preempt(system, way, QUEUED, folder, n < victim_rounds) for n in range(ROUNDS)]
        best = [preempt(system, way, 0, folder, False)[0] for _ in range(ROUNDS)]
        row(f"{way}: first instruction, {QUEUED} jobs queued", summary([r[0] for r in rounds]))
        row(f"{way}: first instruction, empty queue", summary(best))
        row(f"{way}: the victim runs again", summary([r[1] for r in rounds[:victim_rounds]]))
        row(f"{way}: jobs a second, one call each", f"{rate(system, way, folder, 1):.1f}")
        row(f"{way}: jobs a second, as one array", f"{rate(system, way, folder, JOBS):.1f}")


@contextmanager
def as_installed(_: str):
    with Slurm(NODES, settings=(), cred_expire=120) as slurm:
        yield OnSlurm(slurm)


@contextmanager
def tuned(_: str):
    with Slurm(NODES, settings=TUNED, cred_expire=5) as slurm:
        yield OnSlurm(slurm)


@contextmanager
def in_pilots(folder: str):
    with Slurm(NODES, settings=(), cred_expire=120) as slurm, Live(folder) as live:
        live.env |= slurm.env
        live.start("server", "server", "--port=0")
        add_pool(live, gpu="H100:8", nodes=NODES)
        until(lambda: sum(node.state == "ready" for node in live.client.nodes()) == NODES, 90)
        yield OnTidelane(live)


SYSTEMS = {
    "default": ("Slurm as installed", as_installed, 1),
    "tuned": ("Slurm, tuned", tuned, 3),
    "tidelane": ("Tidelane, in pilots on Slurm as installed", in_pilots, ROUNDS),
}


def main() -> None:
    random.seed(0)
    for name in sys.argv[1:] or SYSTEMS:
        title, start, victim_rounds = SYSTEMS[name]
        with tempfile.TemporaryDirectory() as folder, start(folder) as system:
            measure(title, system, folder, victim_rounds)


if __name__ == "__main__":
    main()
