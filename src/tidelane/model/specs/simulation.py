"""What a scenario says that only the simulator may see."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Mebibytes, Name, Nanoseconds, Section, Text
from tidelane.model.specs.scaling import parse_share
from tidelane.model.units import GIB, MILLISECOND, MINUTE, SECOND

Rate = Annotated[Mebibytes, Field(gt=0)]


def _check_date(text: str) -> str:
    try:
        if datetime.fromisoformat(text).year not in range(1971, 2200):
            raise ValueError
    except ValueError:
        raise ValueError(f'{text[:60]!r} is not a date. Write "2027-03-01 09:00".') from None
    return text


class WorkloadSimulation(Section):
    submit: Nanoseconds = 0
    """When it arrives."""
    start: Nanoseconds = MINUTE
    """Its cold start, during which it holds its GPUs and does no work."""
    state: Mebibytes | None = None
    """What an offload copies from each GPU. The default is all the memory that it may use."""


class JobSimulation(WorkloadSimulation):
    duration: Nanoseconds
    """The work to do, at its smallest size. The scheduler never sees it."""
    then: Literal["exit", "idle"] = "exit"
    """With `idle` it keeps its GPUs when its work is done, as a forgotten notebook does."""
    checkpoint_every: Nanoseconds = 30 * MINUTE
    """An eviction loses the work since the last one. 0 is never."""
    step: Nanoseconds = 0
    """The time between two points at which it can offload. An offload waits for the next."""
    start_on: Name | None = None
    """The node of its first start, to set a scene."""


class ServiceSimulation(WorkloadSimulation):
    traffic: Text | None = None
    """A CSV or JSON file of its demand over time, or a log of its requests."""
    demand: Text | None = None
    """What in that file is the demand: a column's name, `sum` of all columns, or `rows`."""
    peak_replicas: Annotated[float, Field(ge=0, le=100_000)] | None = None
    """How many replicas the peak needs. Without it, the series counts requests in hand."""
    request: Annotated[Nanoseconds, Field(gt=0)] | None = None
    """How long one request takes. With it they arrive at random; without it demand is smooth."""


class Prepaid(Section):
    """A capacity reservation or, with an end, a block."""

    nodes: Annotated[int, Field(gt=0, le=100_000)]
    at: Nanoseconds = 0
    """When it starts."""
    lasts: Nanoseconds | None = None


class Shortage(Section):
    """A time in which the cloud declines every request but those for prepaid nodes."""

    at: Nanoseconds
    lasts: Nanoseconds


class PoolSimulation(Section):
    prepaid: tuple[Prepaid, ...] = ()
    shortages: tuple[Shortage, ...] = ()
    cache: Mebibytes | None = None
    """The room for data sets on each of its nodes. The default is as much as they need."""


class Costs(Section):
    """How long each hand-over takes. Most defaults were measured on an H100."""

    pause: Nanoseconds = 24 * MILLISECOND
    stop: Nanoseconds = 150 * MILLISECOND
    """From SIGTERM to free memory."""
    wake: Nanoseconds = SECOND
    """What waking a replica adds to its copy."""
    offload_rate: Rate = 45 * GIB
    """Copied to host memory in a second, from each GPU."""
    restore_rate: Rate = 37 * GIB
    driver_offload_rate: Rate = GIB * 13 // 10
    driver_restore_rate: Rate = GIB * 33 // 10
    host_rate: Rate = 180 * GIB
    """What all copies on one node share. The default is assumed: four times a GPU's link."""


class Fault(Section):
    """Nodes that lose power, and with it all that runs on them."""

    at: Nanoseconds | Literal["peak"]
    """When; `peak` is the moment of the highest demand."""
    node: Name | None = None
    site: Text | None = None
    """Every node with this `site` label."""
    lasts: Nanoseconds | None = None
    """How long until they return. Without it they never do."""
    confirmed_after: Nanoseconds = 5 * MINUTE
    """How long until they are known to be gone, so that their jobs may run elsewhere."""

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if (self.node is None) == (self.site is None):
            raise ValueError('say what is lost, with either "node: NAME" or "site: NAME".')
        return self


class SimulationSpec(Spec):
    type: Literal["simulation"] = "simulation"
    name: Name = "simulation"
    until: Nanoseconds | None = None
    """The end. Without it, the run ends when nothing more can happen."""
    warm_up: Nanoseconds = 0
    """The time that is left out of the figures."""
    begins: Annotated[Text, AfterValidator(_check_date)] = "2024-01-01"
    """The date and time of 0 s, for schedules, prices and budgets. The default is a Monday."""
    jobs: Text | None = None
    """A job trace."""
    job_gpus: Literal["total", "per_worker"] | None = None
    """What the trace's GPUs count, if it also has a column of nodes or workers."""
    job_defaults: dict[str, Any] = Field(default_factory=dict)
    """Fields for each job of the trace."""
    jobs_without_offload: Annotated[float, BeforeValidator(parse_share), Field(ge=0, le=1)] = 0
    """The part of the trace's jobs, of each size, that cannot offload, such as `50%`."""
    faults: tuple[Fault, ...] = ()
    costs: Costs = Costs.model_construct()

    @model_validator(mode="after")
    def _leaves_time_to_measure(self) -> Self:
        if self.until is not None and self.warm_up >= self.until:
            raise ValueError("warm_up leaves no time to measure. Make until later than it.")
        return self

    @property
    def epoch_ns(self) -> int:
        """The moment that 0 s stands for."""
        begins = datetime.fromisoformat(self.begins)
        return int(begins.replace(tzinfo=begins.tzinfo or UTC).timestamp()) * SECOND

    def check_runnable(self) -> None:
        raise Refused(Problem('a simulation cannot be applied. Use "tidelane simulate".', "type"))
