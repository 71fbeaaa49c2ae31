"""Running a scenario from start to end."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tidelane.model.units import HOUR
from tidelane.sim.budgets import join_budgets
from tidelane.sim.event_log import EventLog
from tidelane.sim.modes import Mode, in_mode
from tidelane.sim.pools import join_pools
from tidelane.sim.results import Result, result_of
from tidelane.sim.scenario import Scenario
from tidelane.sim.simulation import Simulation
from tidelane.sim.transfers import join_transfers

Progress = Callable[[float], None]
"""Takes the part that is done, from 0 to 1."""

PARTS: Sequence[Callable[[Simulation], object]] = (join_pools, join_transfers, join_budgets)
"""Each joins a simulation before its first step."""


def prepare(scenario: Scenario, mode: Mode = Mode.TIDAL) -> Simulation:
    simulation = Simulation(in_mode(scenario, mode))
    for join in PARTS:
        join(simulation)
    return simulation


def simulate(
    scenario: Scenario,
    mode: Mode = Mode.TIDAL,
    log: EventLog | None = None,
    progress: Progress = lambda _: None,
) -> Result:
    simulation = prepare(scenario, mode)
    clock = simulation.clock
    if log:
        simulation.listeners.append(log.decided)
        simulation.on_rejection.append(lambda name, why: log.rejected(clock.now, name, why))
        simulation.on_budget.append(
            lambda name, state, why: log.write(clock.now, state, f"budget/{name}", reason=why)
        )
    until_ns, arrivals = scenario.settings.until, len(scenario.arrivals)
    with _rare_collections():
        while simulation.run(clock.now + HOUR):
            progress(clock.now / until_ns if until_ns else simulation.arrived / (arrivals + 1))
    progress(1)
    return result_of(simulation, mode)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """A run makes millions of short-lived objects and few cycles, so looking for those is waste."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 50, 50)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
