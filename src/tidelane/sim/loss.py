"""What a run's GPUs did, in the terms from which `accounting.loss` finds the causes of loss."""

from tidelane.accounting.loss import GpuTime
from tidelane.model.units import WHOLE_GPU
from tidelane.sim.simulation import Simulation
from tidelane.sim.tally import Floats, Tally


def gpu_time_of(simulation: Simulation, window_s: Floats, served: float, kept: float) -> GpuTime:
    agents, jobs, free_gpus = simulation.agents, simulation.jobs, simulation.free_gpus

    def seconds(tally: Tally) -> float:
        return float(tally.sums(window_s)[0])

    alone = sum(s.rounding(window_s) * s.gpus_each for s in simulation.gateway.services)
    return GpuTime(
        capacity=seconds(simulation.machines.gpus),
        held=seconds(agents.allocated) / WHOLE_GPU,
        served=float(served),
        trained=float(kept) + seconds(jobs.lost),
        lost=seconds(jobs.lost),
        starting=seconds(agents.starting) / WHOLE_GPU,
        copying=seconds(agents.copying) / WHOLE_GPU + seconds(jobs.stalled),
        workless=seconds(jobs.idle),
        rounding=alone - seconds(simulation.cards.rounding_saved),
        reserved=seconds(free_gpus.reserved),
        unwanted=seconds(free_gpus.unwanted),
    )
