"""What a scenario says that only the simulator may see."""

from typing import Literal

from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Name, Nanoseconds, Section, Text
from tidelane.model.units import MINUTE


class WorkloadSimulation(Section):
    submit: Nanoseconds = 0
    """When it arrives."""
    start: Nanoseconds = MINUTE
    """Its cold start, during which it holds its GPUs and does no work."""


class JobSimulation(WorkloadSimulation):
    duration: Nanoseconds
    """The work to do. The scheduler never sees it."""
    checkpoint_every: Nanoseconds = 30 * MINUTE
    start_on: Name | None = None
    """The node of its first start, to set a scene."""


class ServiceSimulation(WorkloadSimulation):
    traffic: Text | None = None
    peak_replicas: float | None = None


class SimulationSpec(Spec):
    type: Literal["simulation"] = "simulation"
    name: Name = "simulation"
    until: Nanoseconds | None = None
    warm_up: Nanoseconds = 0

    def check_runnable(self) -> None:
        raise Refused(Problem('a simulation cannot be applied. Use "tidelane simulate".', "type"))
