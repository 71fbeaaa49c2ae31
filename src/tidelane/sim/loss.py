"""Where the GPU time went that was not goodput."""

import numpy as np
from msgspec import Struct

from tidelane.model.units import WHOLE_GPU
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Floats, Tally


class Loss(Struct):
    """Shares of all GPU time. With the goodput they add up to 1."""

    rounding: float
    """The idle part of replicas that had some load."""
    headroom: float
    """Replicas that were ready, and had none."""
    copies: float
    """Offloads, restores, wakes and stops, and gangs that waited for one of those."""
    cold_starts: float
    lost_work: float
    fragments: float
    """Free, and no use to the jobs that were waiting."""
    reservations: float
    """Free, and kept for work that could not start yet."""
    no_work: float
    """Free with no job allowed to run, or held by a job that had nothing more to do."""


CAUSES = {
    "rounding": "rounding up to whole replicas",
    "headroom": "headroom",
    "copies": "copies",
    "cold_starts": "cold starts",
    "lost_work": "lost work",
    "fragments": "fragments",
    "reservations": "reservations",
    "no_work": "no work to run",
}


def loss_of(simulation: Simulation, window_s: Floats, useful: float) -> Loss:
    """`useful` is in GPU-seconds. Headroom and fragments are what the other causes leave."""
    agents, jobs, free_gpus = simulation.agents, simulation.jobs, simulation.free_gpus

    def seconds(tally: Tally) -> float:
        return float(tally.sums(window_s)[0])

    capacity, held = seconds(simulation.machines.gpus), seconds(agents.allocated) / WHOLE_GPU
    alone = sum(s.rounding(window_s) * s.gpus_each for s in simulation.gateway.services)
    lost, starts, copies, idle, rounding, headroom = _split(
        held - useful,
        seconds(jobs.lost),
        seconds(agents.starting) / WHOLE_GPU,
        seconds(agents.copying) / WHOLE_GPU + seconds(jobs.stalled),
        seconds(jobs.idle),
        alone - seconds(simulation.cards.rounding_saved),
    )
    reserved, unwanted, fragments = _split(
        capacity - held, seconds(free_gpus.reserved), seconds(free_gpus.unwanted)
    )
    parts = (rounding, headroom, copies, starts, lost, fragments, reserved, unwanted + idle)
    return Loss(*(np.array(parts) / (capacity or 1)).round(9).tolist())


def _split(whole: float, *wanted: float) -> list[float]:
    """Each part as far as the whole reaches, and then the rest."""
    parts = []
    for amount in (*wanted, whole):
        parts.append(max(min(amount, whole), 0.0))
        whole -= parts[-1]
    return parts
