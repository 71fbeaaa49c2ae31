"""How the services fared when nodes were lost."""

import numpy as np
from msgspec import Struct

from tidelane.model.units import HOUR, SECOND
from tidelane.sim.serving import Serving
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Floats

WATCHED_NS = HOUR


class Outage(Struct):
    lost: str
    """The node or the site."""
    at_s: float
    survived: bool
    """Whether every service met its demand again before waiting requests would time out."""
    recovered_after_s: float | None
    """Until the last of them did; None if one had not within an hour, or by the end."""
    unserved: float
    """In that hour."""


def outages_of(simulation: Simulation) -> list[Outage]:
    outages = []
    for fault, at_ns in simulation.machines.losses:
        seconds = max(min(WATCHED_NS, simulation.end_ns - at_ns) // SECOND, 1)
        edges_s = at_ns / SECOND + np.arange(seconds + 1, dtype=float)
        fates = [_fate(service, edges_s) for service in simulation.gateway.services]
        slowest_s = max((after_s for _, after_s, _, _ in fates), default=0.0)
        demand, unserved = sum(fate[2] for fate in fates), sum(fate[3] for fate in fates)
        outages.append(
            Outage(
                fault.node or fault.site or "",
                at_ns / SECOND,
                all(fate[0] for fate in fates),
                slowest_s if np.isfinite(slowest_s) else None,
                unserved / demand if demand else 0.0,
            )
        )
    return outages


def _fate(service: Serving, edges_s: Floats) -> tuple[bool, float, float, float]:
    spec = service.service.service
    demand, short = service.sums(edges_s)
    met = np.flatnonzero(short <= spec.max_unserved * demand + 1e-6)
    after_s = float(met[0]) if len(met) else np.inf
    return after_s * SECOND <= spec.queue_timeout, after_s, float(demand.sum()), float(short.sum())
