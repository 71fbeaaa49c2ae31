"""What the API and `--json` show of identity, policy, money and search. These fields are public."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Caller:
    user: str
    role: str
    groups: list[str]
    queues: list[str]
    """Those that it may submit to."""
    expires_at: float | None


@dataclass(frozen=True)
class TokenView:
    id: str
    user: str
    role: str
    groups: list[str]
    created_at: float
    expires_at: float | None


@dataclass(frozen=True)
class NewToken(TokenView):
    token: str


@dataclass(frozen=True)
class SecretView:
    name: str
    owner: str
    updated_at: float


@dataclass(frozen=True)
class AuditEntry:
    time: float
    user: str
    role: str
    action: str
    target: str
    outcome: str
    """What became of the target, or else forbidden, refused or failed."""
    detail: str = ""


@dataclass(frozen=True)
class Violation:
    """A rule that a workload does not meet."""

    workload: str
    policy: str
    action: str
    """refuse, warn or audit."""
    message: str
    document: int | None = None
    """Which of the request's specs it is, counted from 0; None for what is running."""


@dataclass(frozen=True)
class PolicyCheck:
    workloads: int
    policies: int
    violations: list[Violation]
    warnings: list[str]
    """What in the policies cannot be honoured."""


@dataclass(frozen=True)
class CostLine:
    kind: str
    """usage, idle, or tier: what the prices of tiers leave over or short of the fleet's cost."""
    group: dict[str, str]
    start: str
    end: str
    gpu_hours: float
    cost: float
    cost_micros: int
    """The cost in millionths of the currency. These add up exactly."""
    cpu_hours: float = 0
    """Core-hours. Like memory, they count only while they have a price."""
    memory_gib_hours: float = 0


@dataclass(frozen=True, kw_only=True)
class TokenLine:
    """What a report is not split by is None."""

    key: str | None = None
    """The name of a key, or "" for calls with a user's token or with none."""
    user: str | None = None
    """Whose key or token it was."""
    service: str | None = None
    model: str | None = None
    requests: int
    input_tokens: int
    output_tokens: int
    estimated_requests: int
    """Those whose tokens are estimates, because the model server gave no final count."""


@dataclass(frozen=True)
class Statement:
    start: str
    """ISO 8601, with the offset of its time zone."""
    end: str
    timezone: str
    currency: str
    by: list[str]
    lines: list[CostLine]
    billed: float
    idle: float
    total: float
    """The sum of the lines. For an admin or a viewer it is the fleet's cost."""
    unpriced_gpu_hours: float
    tokens: list[TokenLine] = field(default_factory=list)
    """What callers used of the services in the statement, by service and key."""
    tier_difference: float = 0
    """The cost that the prices of tiers leave unbilled. With billed and idle it makes the total."""


@dataclass(frozen=True)
class KeyView:
    name: str
    owner: str
    services: list[str]
    rpm: int | None
    tpm: int | None
    created_at: float
    expires_at: float | None


@dataclass(frozen=True)
class NewKey(KeyView):
    key: str


@dataclass(frozen=True)
class PriceView:
    name: str
    pool: str | None
    gpu: str | None
    tier: str | None
    price: float | None
    """Per GPU-hour. None where only CPU or memory is priced."""
    since: float
    until: float | None
    cpu: float | None = None
    """Per core-hour."""
    memory: float | None = None
    """Per GiB-hour."""


@dataclass(frozen=True)
class BudgetView:
    name: str
    queue: str | None
    user: str | None
    unit: str
    """The currency, or GPU-hours."""
    limit: float
    spent: float
    state: str
    """ok, warning or exhausted."""
    action: str
    period_start: str
    period_end: str
    """When it resets."""
    exhausted_by: str | None
    """When it will run out at the present pace, if that is within the period."""
    period: str = ""
    """day, week, month, quarter or year."""
    timezone: str = ""


@dataclass(frozen=True)
class Advice:
    id: str
    workload: str
    owner: str
    queue: str
    finding: str
    """idle, share, gpu, cpu or memory."""
    requested: str
    recommended: str
    evidence: str
    saving: str
    saving_gpus: float
    saving_per_hour: float
    """In the currency."""
    measured_seconds: float


@dataclass(frozen=True)
class Hit:
    kind: str
    """node, gpu or workload."""
    id: str
    name: str
    state: str
    nodes: list[str]
    pool: str
    summary: str
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Hits:
    hits: list[Hit]
    total: int
    """How many match, those past the limit included."""
