"""What a drain would do, as the API and `--json` show it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DrainEffect:
    """What a drain would do to one workload."""

    id: str
    name: str
    owner: str
    state: str
    action: str
    """evicted, shrunk, replaced (a replica) or ends (by its time limit, before the deadline)."""
    unsaved_seconds: float
    """Its work since its last checkpoint. It loses that unless it saves before it is stopped."""
    unsaved_gpu_hours: float
    """The same over all its GPUs, on other nodes too."""
    notes: list[str]


@dataclass(frozen=True)
class DrainPlan:
    node: str
    effects: list[DrainEffect]
    unsaved_gpu_hours: float
