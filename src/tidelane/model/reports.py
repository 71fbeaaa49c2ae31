"""What agents and gateways observe."""

from msgspec import Struct

from tidelane.model.states import Phase

BUSY_GPU_MILLI = 10
BUSY_CPU_MILLI = 100
PROGRAM = "its program"
"""What a fault says in place of the command's first word, since every user sees faults."""


class Contact(Struct, frozen=True, omit_defaults=True):
    """How to reach a node."""

    instance: str = ""
    """Tells this agent's state folder from that of another agent with the same name."""
    address: str = "127.0.0.1"
    proxy_url: str = ""
    proxy_key: str = ""


class Status(Struct, frozen=True, omit_defaults=True):
    """The whole truth about one allocation, so that repeating it does no harm."""

    allocation: str
    phase: Phase
    order: int = 0
    """The order that it has carried out, or failed to."""
    exit_code: int | None = None
    stopped: bool = False
    """Whether it was told to stop before it exited."""
    launched: bool = True
    fault: str = ""
    """Why it could not launch, was ended by its node, or could not carry out the order."""
    can_offload: bool = False
    state_mib: int = 0
    saved_ns: int = 0
    """When it last reported a checkpoint."""
    boundary_ns: int = 0
    """The longest that it should need to reach a point where it can give way."""
    copy_ns: int = 0
    """How long the offload that it reports spent on moving `state_mib`."""
    pinned_mib: int = 0
    """Host memory that it keeps for offloads, even while it runs."""
    obstacle: str = ""
    """Why it cannot offload, for its owner to read."""
    prepared: int = 0
    """The last order for which this member of a replica has drained, or found its memory free."""
    disk_full: bool = False
    """That is why it could not launch."""
    node_fault: str = ""
    """How its node failed a health check, just before its launch or just after it failed."""


class Load(Struct, frozen=True, omit_defaults=True):
    """What one allocation uses. Counters run from the start of its agent."""

    allocation: str
    paused: bool = False
    pauses: int = 0
    paused_ns: int = 0
    """Time that the reflex has kept it stopped."""
    stopping_ns: int = 0
    """Time from a request's arrival to the confirmed stop, over all its pauses."""
    busy_ns: int = 0
    """Time that a replica has had a request in flight."""
    cpu_milli: int = 0
    memory_mib: int = 0
    gpu_milli: int | None = None
    """Measured use of its GPUs, as their mean; None where nothing measures it."""
    gpu_memory_mib: int | None = None
    """The most that it holds on any one of its GPUs."""
    power_mw: int | None = None
    """Its part of its GPUs' draw, which is split by measured use."""
    energy_mj: int | None = None

    @property
    def busy(self) -> bool:
        """Where nothing measures its GPUs, or it has none, its CPU stands in for them."""
        if self.gpu_milli is None:
            return self.cpu_milli >= BUSY_CPU_MILLI
        return self.gpu_milli >= BUSY_GPU_MILLI


class DeviceLoad(Struct, frozen=True, omit_defaults=True):
    busy_milli: int = 0
    used_mib: int = 0
    power_mw: int | None = None
    energy_mj: int | None = None
    """The driver's counter, in millijoules."""


class ReplicaTraffic(Struct, frozen=True, omit_defaults=True):
    """How one replica has answered one gateway since its last report."""

    allocation: str
    revision: int = 0
    answers: int = 0
    errors: int = 0
    """The answers among them that had a status of 500 or above, broke off or timed out."""
    unhealthy: bool = False
    """It keeps failing while other replicas answer, and should be replaced."""


class Demand(Struct, frozen=True, omit_defaults=True):
    """A service's traffic at one gateway since its last report."""

    service: str
    peak: float
    """The most requests that were in flight or waiting at once."""
    mean: float = 0
    requests: int = 0
    failures: int = 0
    latencies_us: tuple[int, ...] = ()
    """A bounded sample of the times to the first byte of the answer."""
    first_tokens: int = 0
    """How many successful answers began their body."""
    first_token_us: tuple[int, ...] = ()
    """A bounded sample of the times from their arrival to that."""
    token_gaps: int = 0
    """How many further pieces of those bodies came."""
    token_gap_us: tuple[int, ...] = ()
    """A bounded sample of the times between two pieces."""
    slots_per_request: float = 1
    """Above 1 if a replica meets the service's `ttft` only with fewer than its `concurrency`."""
    replicas: tuple[ReplicaTraffic, ...] = ()

    @property
    def slots(self) -> float:
        """The peak in the unit of which one replica has `concurrency`."""
        return self.peak * self.slots_per_request
