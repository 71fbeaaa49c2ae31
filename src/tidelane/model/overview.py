"""An overview of the fleet, as the API and `top --json` show it. These fields are public."""

from dataclasses import dataclass, field

RUNGS = ("pause", "offload", "evict")


@dataclass(frozen=True)
class GpuUse:
    """GPUs, or GPU-hours, by what they do. The five add up to the fleet."""

    serving: float = 0
    """A replica has a request in flight."""
    training: float = 0
    """A job runs, and is not paused."""
    held: float = 0
    """Booked, but not working: a replica between requests, or work that starts or stops."""
    idle: float = 0
    down: float = 0
    """Faulty, on a node that is not responding, or empty on a closed one."""

    @property
    def total(self) -> float:
        return self.serving + self.training + self.held + self.idle + self.down


@dataclass(frozen=True)
class ServiceGlance:
    id: str
    name: str
    owner: str
    ready: int
    demand: float
    """The replicas that its traffic needs now."""
    requests_per_second: float
    latency_p99_ms: float | None
    """To the first byte, over its latest requests."""


@dataclass(frozen=True)
class HandOver:
    """A job giving way. Those of one job and rung that follow closely are told as one."""

    time: float
    rung: str
    workload: str
    name: str
    reason: str
    count: int
    mean_seconds: float
    lost_gpu_seconds: float


@dataclass(frozen=True)
class Overview:
    time: float
    emulated: bool
    gpus: GpuUse
    nodes: dict[str, int]
    """How many are in each state."""
    workloads: dict[str, int]
    """How many of those that have not ended are in each state."""
    services: list[ServiceGlance]
    """The busiest first; at most twenty."""
    handovers: list[HandOver]
    """The latest first."""


@dataclass(frozen=True)
class RungTotal:
    count: int
    mean_seconds: float | None


@dataclass(frozen=True)
class Tide:
    """A stretch of history. The series are in GPUs, with null where the server was not running."""

    window: str
    step_seconds: int
    times: list[float]
    series: dict[str, list[float | None]]
    """One for each field of `GpuUse`, and `demand` and `forecast`."""
    gpu_hours: GpuUse
    reserved_gpus: float
    """What a fleet without lending would keep for the services: their peak."""
    reclaimed_gpu_hours: float
    """Training that ran on those GPUs, less the work that evictions threw away."""
    reclaimed_value: float | None
    """The same at the fleet's mean price, if it has one."""
    currency: str
    lost_gpu_hours: float
    requests: int
    failed_requests: int
    handovers: dict[str, RungTotal]
    ahead: list[tuple[float, float]] = field(default_factory=list)
    """The forecast, as times and GPUs."""
