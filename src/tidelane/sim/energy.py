"""Energy in a simulation, from the figures that nodes and pools declare."""

from typing import Any

import numpy as np

from tidelane.core.queries import draws
from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Tally

JOULES_PER_KWH = 3.6e6


class Energy:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._tallies = {"energy_kwh": Tally(), "saved_kwh": Tally()}
        self._watts = (0.0, 0.0)
        simulation.listeners.append(self._decided)
        simulation.extras.append(self._figures)

    def _decided(self, _: list[Event], decision: Decision) -> None:
        if decision.changes:
            found = draws(self._simulation.engine.state).values()
            watts = sum(draw.watts for draw in found), sum(draw.saved_watts for draw in found)
            for tally, now, was in zip(self._tallies.values(), watts, self._watts, strict=True):
                tally.shift(self._simulation.clock.now, now - was)
            self._watts = watts

    def _figures(self, from_s: float, to_s: float) -> dict[str, Any]:
        span = np.array([from_s, to_s])
        return {
            name: round(float(tally.sums(span)[0]) / JOULES_PER_KWH, 2)
            for name, tally in self._tallies.items()
        }
