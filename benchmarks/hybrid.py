"""A simulated week on one own site and two clouds: rent plus transfer against perfect foresight.

With no argument it plays the first of `CASES`. Give the numbers of others, or `all`. It needs
`pip install --group benchmarks`.
"""

import gc
import random
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.figures import heading, row
from benchmarks.foresight import NODE_GPUS, least_cost
from benchmarks.week import WEEK_S, data, scenario_of
from tidelane.formats.job_traces import read_job_trace
from tidelane.model.specs.dataset import DatasetSpec
from tidelane.model.units import HOUR, MINUTE
from tidelane.sim.arrivals import traced_arrivals
from tidelane.sim.pools import join_pools
from tidelane.sim.results import result_of
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Tally
from tidelane.sim.transfers import Transfers

PRICES = {
    "close": {"east": (6.88, 0.09), "west": (7.40, 0.12), "lab": (0, 0.02)},
    "cheap GPUs": {"east": (2.60, 0.09), "west": (2.40, 0.12), "lab": (0, 0.02)},
    "far apart": {"east": (7.00, 0.05), "west": (4.00, 0.08), "lab": (0, 0)},
}
"""For each site, a GPU-hour and a GiB that leaves it. All are assumed."""
DATASETS = 12
JOB = {"within": "site", "checkpoints": "s3://checkpoints"}
SAMPLES_AN_HOUR = 12


class Case(NamedTuple):
    trace: str
    week: int
    prices: str
    seed: int


CASES = [
    Case("itp_cluster04", 1, "close", 1),
    Case("itp_cluster04", 4, "cheap GPUs", 2),
    Case("itp_cluster04", 7, "far apart", 3),
    Case("itp_cluster03", 6, "close", 4),
    Case("philly", 2, "cheap GPUs", 5),
]


def scenario_for(case):
    chance, prices = random.Random(case.seed), PRICES[case.prices]
    scenario = scenario_of(
        {"type": "simulation", "until": "7d", "job_defaults": JOB},
        {"type": "node", "name": "dgx", "count": 25, "gpu": "H100:8", "cache": "8TiB"}
        | {"labels": {"site": "lab"}},
        _cloud("east", prices, chance, {"nodes": 4}),
        _cloud("west", prices, chance, {"nodes": 4, "at": "2d", "lasts": "2d"}),
        *(_dataset(number, prices, chance) for number in range(DATASETS)),
        {"type": "dataset", "name": "private", "size": "1TiB"}
        | {"sources": [{"location": "/data/private", "site": "lab"}]},
    )
    jobs = _jobs(case, chance)
    arrivals = traced_arrivals(jobs, scenario.settings, scenario.nodes, set())
    return replace(scenario, arrivals=list(arrivals))


def _cloud(site, prices, chance, prepaid):
    shortages = [
        {"at": f"{chance.randrange(160)}h", "lasts": f"{chance.randint(2, 8)}h"} for _ in range(3)
    ]
    return {
        "type": "pool",
        "name": site,
        "provider": "ec2",
        "gpu": "H100:8",
        "nodes": "0..200",
        "price": prices[site][0],
        "labels": {"site": site},
        "simulate": {"prepaid": [prepaid], "shortages": shortages, "cache": "8TiB"},
    }


def _dataset(number, prices, chance):
    site, gib = chance.choice(list(prices)), round(50 * 40 ** chance.random())
    source = {"location": f"s3://{site}-data/{number}", "site": site, "speed": "500MiB"}
    sources = [source | {"price": prices[site][1]}]
    return {"type": "dataset", "name": f"set-{number}", "size": f"{gib}GiB", "sources": sources}


def _jobs(case, chance):
    """The traces name no data. Jobs of one size that come within one hour are taken for a sweep,
    and share a data set. The n-th data set is used 1/n as often as the first.
    """
    jobs = read_job_trace(Path(data(f"jobs/{case.trace}.csv")), None)
    from_s = min(job.submit_s for job in jobs) + case.week * WEEK_S
    weights = [1 / (number + 1) for number in range(DATASETS)]

    @cache
    def fields_of(hour, gpus):
        kind = chance.random()
        if kind < 0.15:
            return {"data": ["private"]} if kind < 0.05 and gpus <= 8 else {}
        return {"data": [f"set-{chance.choices(range(DATASETS), weights)[0]}"]}

    return [
        job._replace(submit_s=at_s, fields=fields_of(at_s // 3600, job.gpus))
        for job in jobs
        if 0 <= (at_s := job.submit_s - from_s) < WEEK_S
    ]


def blinded(spec):
    """The scheduler still knows what each node has cached, and where data may be used. It does
    not know where a bucket is, or that fetching from it takes money and time.
    """
    if not isinstance(spec, DatasetSpec) or not spec.by_key:
        return spec
    unknown = {"site": None, "price": 0, "speed": 10**9}
    sources = tuple(source.model_copy(update=unknown) for source in spec.sources)
    return DatasetSpec.model_construct(name=spec.name, size=spec.size, sources=sources)


class Week:
    """One run, with the work that was kept and the GPU-hours that the bound does not pay for."""

    def __init__(self, scenario, blind):
        told = [blinded(spec) if blind else spec for spec in scenario.declarations]
        self.simulation = simulation = Simulation(replace(scenario, declarations=told))
        self.work, self.rented_idle, self.own_idle = defaultdict(Tally), 0, 0
        join_pools(simulation)
        Transfers(simulation, [s for s in scenario.declarations if isinstance(s, DatasetSpec)])
        simulation.jobs.on_kept.append(self._keep)
        while simulation.run(simulation.clock.now + HOUR // SAMPLES_AN_HOUR):
            self._sample()
        self.result = result_of(simulation, "tidal")

    def _keep(self, job, *stretch):
        self.work[next(iter(job.spec.data), None)].add(*stretch)

    def _sample(self):
        state, held_milli = self.simulation.engine.state, self.simulation.agents.held_milli
        rented = [machine for machine in state.pools.machines.values() if machine.rent_micro]
        busy = sum(held_milli[machine.id] for machine in rented) / 1000
        own = (node.id for node in state.nodes.values() if not node.rent_micro)
        free = sum(NODE_GPUS - held_milli[name] / 1000 for name in own)
        self.rented_idle += (len(rented) * NODE_GPUS - busy) / SAMPLES_AN_HOUR
        self.own_idle += min(free, busy) / SAMPLES_AN_HOUR


def report(scenario, blind):
    began = time.process_time()
    week = Week(scenario, blind)
    row("Blind to data" if blind else "Tidelane", f"({time.process_time() - began:.0f} s of CPU)")
    result, jobs = week.result, week.simulation.jobs.all
    paid, least = (
        (result.extras["rent"], result.extras["transfer"]),
        least_cost(scenario, week.work),
    )
    done = sum(tally.sums(np.array([0, WEEK_S]))[0] for tally in week.work.values()) / 3600
    end_ns = scenario.settings.until
    waits = (
        np.array(
            [(end_ns if j.started_ns is None else j.started_ns) - j.submitted_ns for j in jobs]
        )
        / MINUTE
    )
    is_bound = np.array(["private" in each.spec.data for each in scenario.arrivals])
    spread = np.median(free := waits[~is_bound]), np.mean(free), np.percentile(free, 95)
    stays = [((job.finished_ns or end_ns) - job.submitted_ns) / MINUTE for job in jobs]
    row("  Rent + transfer", _sum(*paid))
    row("  Perfect foresight pays at least", _sum(*least))
    row("  Above that", f"{sum(paid) / sum(least) - 1:+.1%}")
    row("  GPU-hours rented", f"{result.extras['rented_gpu_hours']:,.0f}")
    row("    while they held no work", f"{week.rented_idle:,.0f}")
    row("    while own or prepaid GPUs were free", f"{week.own_idle:,.0f}")
    row("  GPU-hours of work kept, and lost", f"{done:,.0f}, {result.lost_gpu_hours:,.0f}")
    row("  Wait: median, mean, 95th percentile", "{:.1f}, {:.1f}, {:.1f} min".format(*spread))
    row("    of the jobs bound to the own site, mean", f"{np.mean(waits[is_bound]):.1f} min")
    row("  From submission to the end, mean", f"{np.mean(stays):.1f} min, {len(jobs):,} jobs")
    return sum(paid)


def _sum(rent, transfer):
    return f"{rent:,.0f} + {transfer:,.0f} = {rent + transfer:,.0f}"


if __name__ == "__main__":
    gc.set_threshold(100_000, 50, 50)
    words = sys.argv[1:] or ["1"]
    for number, case in enumerate(CASES, 1):
        if str(number) in words or "all" in words:
            heading(f"{number}. {case.trace}, week {case.week}, prices: {case.prices} (simulated)")
            scenario = scenario_for(case)
            paid, paid_blind = report(scenario, blind=False), report(scenario, blind=True)
            row("Against blind", f"{paid / paid_blind - 1:+.1%}")
