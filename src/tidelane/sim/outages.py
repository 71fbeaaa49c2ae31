"""How the services fared when nodes were lost."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tidelane.model.units import HOUR, SECOND, roughly
from tidelane.sim.serving import Serving
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Floats

WATCHED_NS = HOUR


class Outage(Struct):
    lost: str
    """The node or the site."""
    at_s: float
    survived: bool | None
    """Whether no service was short for so long that waiting requests would time out.

    None if the run ended before that could show.
    """
    recovered_after_s: float | None
    """Until every service met its demand again; None if one had not in an hour, or by the end."""
    unserved: float
    """In that hour."""

    @property
    def verdict(self) -> str:
        loss = f"losing {self.lost} at {roughly(int(self.at_s * SECOND))}"
        if self.survived is None:
            return (
                f"the run ends too soon after {loss} to tell if the services survive. "
                'Set a later "until".'
            )
        met = "is not met again"
        if self.recovered_after_s is not None:
            met = f"is met again after {roughly(int(self.recovered_after_s * SECOND))}"
        return (
            f"the services {'survive' if self.survived else 'do NOT survive'} {loss}. In the hour "
            f"that follows, demand {met}, and {self.unserved:.2%} goes unserved."
        )


class _Fate(NamedTuple):
    timed_out: bool
    recovered_after_s: float
    demand: float
    unserved: float


def outages_of(simulation: Simulation) -> list[Outage]:
    outages = []
    for fault, at_ns in simulation.machines.losses:
        seconds = max(min(WATCHED_NS, simulation.end_ns - at_ns) // SECOND, 1)
        edges_s = at_ns / SECOND + np.arange(seconds + 1, dtype=float)
        fates = [_fate(service, edges_s) for service in simulation.gateway.services]
        slowest_s = max((fate.recovered_after_s for fate in fates), default=0.0)
        demand, unserved = sum(f.demand for f in fates), sum(f.unserved for f in fates)
        recovered, timed_out = bool(np.isfinite(slowest_s)), any(f.timed_out for f in fates)
        cut_short = at_ns + WATCHED_NS > simulation.end_ns
        outages.append(
            Outage(
                fault.node or fault.site or "",
                at_ns / SECOND,
                None if cut_short and not (recovered or timed_out) else recovered and not timed_out,
                slowest_s if recovered else None,
                unserved / demand if demand else 0.0,
            )
        )
    return outages


def _fate(service: Serving, edges_s: Floats) -> _Fate:
    spec = service.service.service
    demand, short = service.sums(edges_s)
    met = np.flatnonzero(short <= spec.max_unserved * demand + 1e-6)
    # What is left may be enough at first, and fall short for good as demand rises.
    bounds = np.concatenate([[-1], met, [len(short)]])
    too_long = np.flatnonzero((np.diff(bounds) - 1) * SECOND > spec.queue_timeout)
    recovery = met[too_long[-1] :] if len(too_long) else met
    after_s = float(recovery[0]) if len(recovery) else np.inf
    return _Fate(len(too_long) > 0, after_s, float(demand.sum()), float(short.sum()))
