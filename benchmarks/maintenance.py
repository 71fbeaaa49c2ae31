"""What maintenance costs on its day, in the simulator, beside two other ways to empty nodes.

Each case is a day of a week from `benchmarks.week`. `python -m benchmarks.maintenance 0 2` plays
only those cases.
"""

import sys
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing import Pipe, get_context
from statistics import mean
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.figures import heading
from benchmarks.week import week
from tidelane.core.placement import lending
from tidelane.model.events import Apply, Drain, Submission, Undrain
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.specs.workloads import JobSpec
from tidelane.model.units import DAY, HOUR, MINUTE, NEVER
from tidelane.sim.results import result_of
from tidelane.sim.runs import prepare

FLEET = 32
NOTICE_NS = DAY


class Case(NamedTuple):
    traffic: str
    day: int
    hour: int
    nodes: int
    hours: int
    checkpoint_every: str = "30m"

    @property
    def start_ns(self):
        return (self.day - 1) * DAY + self.hour * HOUR

    @property
    def names(self):
        return [f"dgx-{n * FLEET // self.nodes}" for n in range(self.nodes)]

    @property
    def outage(self):
        """Its share of the day's GPU time."""
        return self.nodes / FLEET * self.hours / 24


CASES = [
    Case("Azure", 2, 10, 4, 4),
    Case("Azure", 3, 6, 8, 4),
    Case("Azure", 2, 12, 32, 2),
    Case("ServeGen", 2, 14, 8, 4),
    Case("ServeGen", 3, 4, 16, 2),
    Case("BurstGPT", 2, 9, 8, 8),
    Case("Azure", 2, 16, 8, 4, "2h"),
    Case("Azure", 2, 16, 32, 2, "2h"),
]


def with_time_limits(scenario):
    """Twice what each job needs, and ten minutes. Slurm's backfill can do nothing without them."""

    def limited(arrival):
        limit = {"max_duration": 2 * arrival.facts.duration + 10 * MINUTE}
        return arrival._replace(spec=arrival.spec.model_copy(update=limit))

    arrivals = [limited(a) if isinstance(a.spec, JobSpec) else a for a in scenario.arrivals]
    return replace(scenario, arrivals=arrivals)


def reserve(simulation, case):
    fields = {"node_list": case.names, "from": "24h", "lasts": f"{case.hours}h"}
    spec = parse_spec({"type": "reservation", "name": "repair", **fields})
    applied = Apply("admin", (Submission(spec, ""),), admin=True)
    simulation.clock.at(case.start_ns - NOTICE_NS, simulation.post, applied)


def drain(simulation, case):
    for name in case.names:
        simulation.clock.at(case.start_ns - MINUTE, simulation.post, Drain(name))
        simulation.clock.at(case.start_ns + case.hours * HOUR, simulation.post, Undrain(name))


def only_backfill():
    """As in Slurm, a job starts on a reserved node only if its time limit ends before that."""
    return patch.multiple(lending, SHORTEST_LOAN_NS=NEVER, SHORTEST_GANG_LOAN_NS=NEVER)


WAYS = {
    "Reservation": (reserve, nullcontext),
    "Backfill only": (reserve, only_backfill),
    "Late drain": (drain, nullcontext),
}


def play_on(simulation, case, arrange=lambda *_: None, rules=nullcontext):
    """The day's figures, and how many allocations were on the nodes when the window began.

    It runs in a fork, so that every way starts from the same moment of one run.
    """

    def play():
        with rules():
            arrange(simulation, case)
            simulation.run(case.start_ns)
            infos = simulation.engine.state.node_infos
            left = sum(len(infos[name].allocations) for name in case.names)
            simulation.run()
        result = result_of(simulation, "tidal")
        sender.send((result.goodput, result.unserved, left))

    receiver, sender = Pipe(duplex=False)
    with sender:
        get_context("fork").Process(target=play).start()
    return receiver.recv()


def main():
    heading("Maintenance in the simulator: points of the day's goodput, beyond the outage (in all)")
    print(f"| Traffic | Window | Checkpoints | Goodput without | {' | '.join(WAYS)} |")
    costs = {way: [] for way in WAYS}
    for case in [CASES[int(number)] for number in sys.argv[1:]] or CASES:
        defaults = {"offload": "torch", "simulate": {"checkpoint_every": case.checkpoint_every}}
        span = {"warm_up": f"{case.day - 1}d", "until": f"{case.day}d"}
        simulation = prepare(with_time_limits(week(case.traffic, job_defaults=defaults, **span)))
        simulation.run(case.start_ns - NOTICE_NS)
        undisturbed, cells = play_on(simulation, case)[0], []
        for way, (arrange, rules) in WAYS.items():
            goodput, unserved, left = play_on(simulation, case, arrange, rules)
            in_all = 100 * (undisturbed - goodput)
            costs[way].append(in_all - 100 * undisturbed * case.outage)
            late = f", {left} left" if left else ""
            cells.append(f"{costs[way][-1]:.1f} ({in_all:.1f}), {unserved:.2%}{late}")
        window = f"{case.nodes} nodes, {case.hours} h, day {case.day} at {case.hour:02}:00"
        facts = (case.traffic, window, case.checkpoint_every, f"{undisturbed:.1%}")
        print(f"| {' | '.join((*facts, *cells))} |", flush=True)
    print(f"| Mean | | | | {' | '.join(f'{mean(each):.1f}' for each in costs.values())} |")


if __name__ == "__main__":
    main()
