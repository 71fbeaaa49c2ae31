"""The scheduler on a large, busy fleet, with the journal on, beside a plain scan of its nodes.

Eight-GPU nodes are kept 90% full by a quota, with ten jobs queued for each node. In every step some
jobs end, as many arrive, and those just placed are reported running. All of that is timed, with
the commits and snapshots; making the events is not.
"""

import argparse
import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import count
from random import Random

from benchmarks.figures import heading, latencies, row
from tidelane.core.engine import Engine
from tidelane.core.state.resources import fits
from tidelane.model.changes import Decision
from tidelane.model.events import Apply, Event, NodeJoined, Observed, Submission
from tidelane.model.hardware import Device, Hardware
from tidelane.model.records import Allocation
from tidelane.model.reports import Status
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.states import Phase, Stage
from tidelane.model.units import GIB, MILLISECOND
from tidelane.store.database import open_database
from tidelane.store.journal import Journal

ENDINGS_PER_STEP = 200
PLACEMENTS = 30_000
PREEMPTIONS = 300
TEAMS = 4
SHAPES = {
    (0.25, 2, 1): 8, (0.5, 4, 1): 10, (1, 8, 1): 30, (1, 16, 1): 15, (2, 16, 1): 10,
    (2, 32, 1): 6, (4, 48, 1): 10, (8, 96, 1): 8, (8, 96, 2): 2, (8, 96, 4): 1,
}  # fmt: skip
"""GPUs and cores on each of so many nodes, and how many of 100 jobs ask for that."""


class Fleet:
    def __init__(self, nodes: int, folder: str) -> None:
        self.engine, self.journal = Engine(), Journal(open_database(f"sqlite:///{folder}/j.db"))
        self.random, self.ids, self.now = Random(0), count(), time.time_ns()
        self.deciding_s = self.storing_s = 0.0
        self.placed, self.reports, self.running = 0, list[Event](), list[str]()
        devices = (Device("H100", 80 * GIB),) * 8
        racks = [(("rack", f"r{number // 16}"),) for number in range(nodes)]
        hardware = (Hardware(devices, 128_000, 2048 * GIB, labels=rack) for rack in racks)
        self.step([NodeJoined(f"n{number}", each) for number, each in enumerate(hardware)])
        teams = [{"name": f"team{number}", "parent": "all"} for number in range(TEAMS)]
        queues = [{"name": "all", "limit": nodes * 8 * 9 // 10}, *teams]
        self.step([self.apply({"type": "queue", **queue}) for queue in queues])
        while len(self.engine.state.pending) < 10 * nodes:
            self.step([self.job() for _ in range(nodes)])

    def apply(self, spec: dict[str, object]) -> Event:
        submission = Submission(parse_spec(spec), f"{next(self.ids):012x}")
        return Apply("ada", (submission,), always_new=True)

    def job(self, priority: int = 0) -> Event:
        gpus, cpu, nodes = self.random.choices(list(SHAPES), list(SHAPES.values()))[0]
        sizes = {"gpu": gpus, "cpu": cpu, "memory": f"{cpu * 12}GiB", "nodes": nodes}
        place = {"queue": f"team{self.random.randrange(TEAMS)}", "priority": priority}
        return self.apply({"type": "job", "name": "train", "run": "true", **sizes, **place})

    def endings(self, jobs: int) -> list[Event]:
        ended = (self.running.pop(self.random.randrange(len(self.running))) for _ in range(jobs))
        members = [member for id_ in ended for member in self.engine.state.members(id_)]
        return [Observed(m.node, (Status(m.id, Phase.EXITED, m.order, 0),)) for m in members]

    def step(self, events: list[Event]) -> None:
        self.now += 100 * MILLISECOND
        began = time.perf_counter()
        decision = self.engine.step(self.now, self.reports + events)
        decided = time.perf_counter()
        self.journal.commit(self.now, decision)
        if self.journal.wants_snapshot:
            self.journal.snapshot(self.engine.state.records())
        self.deciding_s += decided - began
        self.storing_s += time.perf_counter() - decided
        self.obey(decision)

    def obey(self, decision: Decision) -> None:
        self.reports = []
        for a in (c.after for c in decision.changes if isinstance(c.after, Allocation)):
            if a.stage is Stage.STARTING:
                self.reports.append(Observed(a.node, (Status(a.id, Phase.RUNNING, a.order),)))
                self.placed += 1
                self.running += [a.workload] * (a.rank == 0)
            elif a.stage is Stage.STOPPING:
                status = Status(a.id, Phase.EXITED, a.order, 143, stopped=True)
                self.reports.append(Observed(a.node, (status,)))

    def churn(self, placements: int) -> None:
        self.deciding_s, self.storing_s, self.placed = 0.0, 0.0, 0
        while self.placed < placements:
            arrivals = [self.job() for _ in range(ENDINGS_PER_STEP)]
            self.step(self.endings(ENDINGS_PER_STEP) + arrivals)

    def preemptions(self) -> list[float]:
        took_s = []
        while len(took_s) < PREEMPTIONS:
            self.step([])
            self.step([])
            before_s = self.deciding_s
            self.step([self.job(priority=1)])
            if any(r.statuses[0].stopped for r in self.reports if isinstance(r, Observed)):
                took_s.append(self.deciding_s - before_s)
        return took_s

    def scans_per_second(self) -> float:
        """Only the choice of the tightest node, with no booking, quota, queue or journal."""
        state = self.engine.state
        shapes = [key.shape for key in state.pending.classes]
        began = time.perf_counter()
        for shape in shapes:
            roomy = (r for r in state.node_infos.values() if fits(r.free, r.node.hardware, shape))
            min(roomy, key=lambda r: sum(card.job_milli for card in r.free.cards), default=None)
        return len(shapes) / (time.perf_counter() - began)


def measure(nodes: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(nodes, folder)
        fleet.churn(2 * nodes)
        gc.freeze()  # As the server does once it has loaded.
        gc.set_threshold(50_000, 20, 100)
        fleet.churn(PLACEMENTS)
        placed, state = fleet.placed, fleet.engine.state
        heading(f"{nodes} nodes, {len(state.pending)} jobs queued")
        row("placements a second", f"{placed / (fleet.deciding_s + fleet.storing_s):.0f}")
        row("the same without the journal's time", f"{placed / fleet.deciding_s:.0f}")
        row("a plain scan, choosing a node and nothing else", f"{fleet.scans_per_second():.0f}")
        latencies("a step that preempts to stay within the quota", fleet.preemptions())
        fleet.step([fleet.apply({"type": "queue", "name": "all"})])
        latencies("a step that preempts for room, with the quota lifted", fleet.preemptions())
        row("peak memory", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")


def measure_commit(commit: str, nodes: int) -> None:
    """With that commit's own copy of this benchmark, which plays the same jobs."""
    with tempfile.TemporaryDirectory() as folder:
        tree = subprocess.check_output(["git", "archive", commit, "src", "benchmarks"])
        subprocess.run(["tar", "--extract"], input=tree, cwd=folder, check=True)
        print(f"\nAt commit {commit}:", end="", flush=True)
        command = [sys.executable, "-m", "benchmarks.scheduler", str(nodes)]
        subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": "src"}, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[500, 5000])
    parser.add_argument("--beside", metavar="COMMIT", help="measure a release too")
    options = parser.parse_args()
    for size in options.nodes:
        measure(size)
        if options.beside:
            measure_commit(options.beside, size)
