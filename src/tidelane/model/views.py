"""What the API and `--json` show. These fields are public: add to them, never change them."""

from dataclasses import dataclass, field
from typing import Any

from tidelane.model.states import FINISHED, WorkloadState


@dataclass(frozen=True)
class Applied:
    """What became of one spec."""

    type: str
    name: str
    action: str
    """created, updated, replaced, unchanged, skipped or deleted."""
    id: str | None = None
    ends: list[str] = field(default_factory=list)
    """Running workloads that the change ends."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class WorkloadView:
    id: str
    name: str
    owner: str
    type: str
    queue: str
    state: WorkloadState
    reason: str
    gpus: dict[str, list[int]]
    exit_code: int | None
    priority: int
    restarts: int
    emulated: bool
    submitted_at: float
    """Seconds since 1970, like every time in the API."""
    started_at: float | None = None
    finished_at: float | None = None
    array: str | None = None
    """The id of the array that it is part of."""
    url: str | None = None
    ready: int | None = None
    pauses: int = 0
    """How often requests have paused it on its present node."""
    paused_seconds: float = 0
    pause_latency_ms: float | None = None
    """The mean time from a request's arrival at the node to the job's confirmed stop."""
    warnings: list[str] = field(default_factory=list)
    """What policies said of it, in the answer to its submission."""
    hold: str | None = None
    """`owner` or `admin`, while one of them keeps it from starting."""
    begin_at: float | None = None
    """The start that it was told to wait for."""
    virtual_machine: bool = False
    """Whether the job is one run of a KubeVirt machine."""

    @property
    def finished(self) -> bool:
        return self.state in FINISHED


@dataclass(frozen=True)
class AllocationView:
    id: str
    node: str
    rank: int
    gpus: list[int]
    stage: str
    reason: str
    member: int = 0
    """Its place in a replica that spans nodes. There, `rank` is the replica's number."""


@dataclass(frozen=True)
class EventView:
    time: float
    event: str
    workload: str
    gpus: dict[str, list[int]]
    reason: str
    took_seconds: float


@dataclass(frozen=True)
class WorkloadDetail(WorkloadView):
    spec: dict[str, Any] = field(default_factory=dict)
    allocations: list[AllocationView] = field(default_factory=list)
    events: list[EventView] = field(default_factory=list)
    sweep_values: dict[str, str] = field(default_factory=dict)
    """The variables that this job of a sweep gets. Like the spec, only for its owner and admins."""


@dataclass(frozen=True)
class Explanation:
    """Why a workload is in its state."""

    name: str
    state: WorkloadState
    reason: str
    remedies: list[str] = field(default_factory=list)
    expected_start_at: float | None = None


@dataclass(frozen=True)
class GpuView:
    index: int
    model: str
    memory_mib: int
    booked_mib: int
    foreign_mib: int
    state: str
    """Whose memory is on it: idle, training, serving or shared. Or else faulty or withheld."""
    workloads: list[str]
    utilization: float | None = None
    fault: str = ""
    withheld: str = ""
    """Why it is not Tidelane's to use."""
    uuid: str = ""
    activity: str = ""
    """What it does: serving, training, shared, held, idle, down or withheld."""
    reason: str = ""
    """Why it is held, down or withheld."""


@dataclass(frozen=True)
class NodeView:
    name: str
    state: str
    """ready, draining, closed or silent."""
    reason: str
    emulated: bool
    pool: str
    gpus: list[GpuView]
    cpu: float
    cpu_booked: float
    memory_mib: int
    memory_booked_mib: int
    labels: dict[str, str]
    resources: dict[str, int]
    drained: bool = False
    """Whether an admin has drained it, even if it is silent."""
    drain_deadline_at: float | None = None
    reservations: list[str] = field(default_factory=list)
    """The names of those that keep it now or will, soonest first."""


@dataclass(frozen=True)
class QuotaView:
    model: str
    used: float
    guarantee: float
    limit: float | None


@dataclass(frozen=True)
class ResourceQuotaView:
    resource: str
    """`cpu` in cores, `memory` in MiB, or a named resource."""
    used: float
    guarantee: float
    limit: float | None


@dataclass(frozen=True)
class QueueView:
    """Amounts are GPUs, and include those of the queues below."""

    name: str
    parent: str | None
    weight: float
    used: float
    guarantee: float
    limit: float | None
    by_model: list[QuotaView]
    waiting: int
    """Jobs that are in line for room."""
    fair_share: float
    """Present and past use over its weight. Of sibling queues, the lowest goes first."""
    by_resource: list[ResourceQuotaView] = field(default_factory=list)
    held: int = 0
    """The waiting jobs that may not start even where there is room, as when a budget is spent."""
    held_by: str = ""
    pending: int = 0
    """All pending workloads, with those that wait for another or for a time."""


@dataclass(frozen=True)
class RevisionView:
    revision: int
    state: str
    """current, superseded or rolled_back."""
    created_at: float
    reason: str
    changed: list[str]
    """The fields in which it differs from the revision before."""
    spec: dict[str, Any] | None
    """Only for its owner and admins."""


@dataclass(frozen=True)
class RolloutView:
    name: str
    revision: int
    state: str
    """progressing, watching, complete, failed or rolled_back."""
    reason: str
    updated_replicas: int
    """Ready replicas of this revision."""
    old_replicas: int
    """Ready replicas of other revisions."""
    weights: dict[int, int]
    """The percentage of requests for each revision, while they are split."""
