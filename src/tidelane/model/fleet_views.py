"""What the API and `--json` show of pools. These fields are public."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class MachineView:
    name: str
    state: str
    """requested, starting, joined, closing or terminating."""
    reason: str
    kind: str
    provider_id: str
    gpus: int
    price: float
    """Per GPU-hour."""
    since: float
    prepaid: bool = False
    choice: str = ""
    """Why it comes from this pool and is of this kind."""


@dataclass(frozen=True)
class PrepaidView:
    """A capacity reservation or a block."""

    kind: str
    held: int
    left: int
    starts_at: float | None
    ends_at: float | None


@dataclass(frozen=True)
class PoolView:
    name: str
    provider: str
    state: str
    """ready, connecting, troubled or deleting."""
    reason: str
    nodes: int
    """How many of its nodes take work."""
    least: int
    most: int | None
    price: float
    hourly_cost: float
    machines: list[MachineView]
    prepaid: list[PrepaidView] = field(default_factory=list)


@dataclass(frozen=True)
class EnergyView:
    node: str
    source: str
    """nvml (measured, GPUs only), declared (the whole node) or unknown."""
    kwh: float | None
    saved_kwh: float
    """What it would have used beyond that, had it idled and not been powered off."""
    hours_on: float
    hours_off: float
