"""Where the fleet's idle time went, as the API and `report idle --json` show it. It is public."""

from dataclasses import dataclass

NOTABLE_SHARE = 0.01
"""Commands give the remedy of each cause that takes at least this much of all GPU time."""


@dataclass(frozen=True)
class IdleCause:
    cause: str
    """Its key in the `loss` of a simulation."""
    title: str
    share: float
    """Of all GPU time."""
    gpu_hours: float
    cost: float | None
    """At the fleet's mean price, if it has one."""
    meaning: str
    remedy: str
    """The change that wins most of it back."""
    services: list[str]
    """For rounding and headroom, and for spans of up to a week: those with the most."""


@dataclass(frozen=True)
class IdleReport:
    window: str
    gpu_hours: float
    """All that could have been used, which leaves out GPUs that were down."""
    goodput: float
    """The share that served demand or did training that was kept."""
    serving: float
    training: float
    currency: str
    causes: list[IdleCause]
    """The largest first. Their shares and the goodput add up to 1."""
    times: list[float]
    series: dict[str, list[float | None]]
    """GPUs by cause, with null where no server ran. Lost work is left out: it is known too late."""
