"""The states of workloads and allocations, and the one table of what each state holds."""

from enum import IntEnum, StrEnum
from typing import NamedTuple


class WorkloadState(StrEnum):
    PENDING = "pending"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    OFFLOADED = "offloaded"
    STOPPING = "stopping"
    LOST = "lost"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


FINISHED = frozenset({WorkloadState.SUCCEEDED, WorkloadState.FAILED, WorkloadState.CANCELLED})


class Stage(StrEnum):
    """Where an allocation is in its life. The values are stored, and shown by the API."""

    NOMINATED = "reserved"
    """Its devices are chosen, and it waits for preempted work to leave them. No agent knows it."""
    STARTING = "starting"
    RUNNING = "running"
    USER_PAUSED = "held"
    """Paused by its owner, so it keeps everything."""
    PAUSING = "pausing"
    PAUSED = "paused"
    """Paused by the core. The node's own reflex pauses are too short to be a stage."""
    UNPAUSE_PENDING = "unpausing"
    """Paused, with its compute reserved while preempted work leaves."""
    OFFLOADING = "offloading"
    OFFLOADED = "offloaded"
    RESTORE_PENDING = "recalled"
    """Offloaded, with its devices reserved while preempted work leaves them."""
    RESTORING = "restoring"
    STOPPING = "stopping"
    STOPPING_OFFLOADED = "discarding"
    """Stopping while offloaded."""
    STOPPING_PAUSED = "unloading"
    """Stopping while paused."""
    STUCK = "stuck"
    """Long past its order to stop. No plan counts on its resources any more."""
    STUCK_OFFLOADED = "stuck offloaded"
    STUCK_PAUSED = "stuck paused"


class ClosedBy(StrEnum):
    """What keeps new work off a node."""

    NOBODY = ""
    DRAIN = "drain"
    NOT_BORROWED = "not borrowed"
    """It belongs to a pool, and is not on loan now."""
    RETURNING = "returning"
    PROVIDER = "provider"
    """The system that lends it can start nothing there."""
    DISK_PRESSURE = "disk pressure"
    MAINTENANCE = "maintenance"
    HEALTH_CHECK = "health check"
    JOB_FAILURES = "job failures"


TRANSIENT_CLOSURES = frozenset(
    {ClosedBy.NOBODY, ClosedBy.DISK_PRESSURE, ClosedBy.HEALTH_CHECK, ClosedBy.JOB_FAILURES}
)
"""These end by themselves, so a health check or maintenance may take their place."""


class Entitlement(IntEnum):
    """Which guarantee covers a claim."""

    NONE = 0
    INHERITED = 1
    """That of a queue above its own."""
    OWN = 2


class Goal(StrEnum):
    """What an agent is to make of an allocation."""

    RUN = "run"
    PAUSE = "pause"
    OFFLOAD = "offload"
    STOP = "stop"


class Phase(StrEnum):
    """What an agent sees of an allocation."""

    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    OFFLOADED = "offloaded"
    EXITED = "exited"


class Held(NamedTuple):
    compute: bool = False
    """The GPUs' time. Whoever holds this keeps others from it, and is charged for it."""
    gpu_memory: bool = False
    host: bool = False
    """CPU, host memory and named resources."""
    offload_memory: bool = False
    """Host memory for the GPU state and, without `gpu_memory`, a residue on each card."""


NOTHING = Held()
EVERYTHING = Held(compute=True, gpu_memory=True, host=True)
RESIDENT = Held(gpu_memory=True, host=True)
ON_HOST = Held(host=True, offload_memory=True)
IN_TRANSIT = Held(compute=True, gpu_memory=True, host=True, offload_memory=True)


class StageResources(NamedTuple):
    now: Held
    """What it holds until a change is observed."""
    planned: Held
    """What it will hold once the order in force is carried out."""
    goal: Goal | None


STAGE_RESOURCES = {
    Stage.NOMINATED: StageResources(NOTHING, EVERYTHING, None),
    Stage.STARTING: StageResources(EVERYTHING, EVERYTHING, Goal.RUN),
    Stage.RUNNING: StageResources(EVERYTHING, EVERYTHING, Goal.RUN),
    Stage.USER_PAUSED: StageResources(EVERYTHING, EVERYTHING, Goal.PAUSE),
    Stage.PAUSING: StageResources(EVERYTHING, RESIDENT, Goal.PAUSE),
    Stage.PAUSED: StageResources(RESIDENT, RESIDENT, Goal.PAUSE),
    Stage.UNPAUSE_PENDING: StageResources(RESIDENT, EVERYTHING, Goal.PAUSE),
    Stage.OFFLOADING: StageResources(IN_TRANSIT, ON_HOST, Goal.OFFLOAD),
    Stage.OFFLOADED: StageResources(ON_HOST, ON_HOST, Goal.OFFLOAD),
    Stage.RESTORE_PENDING: StageResources(ON_HOST, IN_TRANSIT, Goal.OFFLOAD),
    Stage.RESTORING: StageResources(IN_TRANSIT, EVERYTHING, Goal.RUN),
    Stage.STOPPING: StageResources(EVERYTHING, NOTHING, Goal.STOP),
    Stage.STOPPING_OFFLOADED: StageResources(ON_HOST, NOTHING, Goal.STOP),
    Stage.STOPPING_PAUSED: StageResources(RESIDENT, NOTHING, Goal.STOP),
    Stage.STUCK: StageResources(EVERYTHING, EVERYTHING, Goal.STOP),
    Stage.STUCK_OFFLOADED: StageResources(ON_HOST, ON_HOST, Goal.STOP),
    Stage.STUCK_PAUSED: StageResources(RESIDENT, RESIDENT, Goal.STOP),
}

LEAVING = frozenset(stage for stage, terms in STAGE_RESOURCES.items() if terms.goal is Goal.STOP)
STUCK_WITH = {
    STAGE_RESOURCES[s].now: s
    for s in LEAVING
    if STAGE_RESOURCES[s].now == STAGE_RESOURCES[s].planned
}
"""By what it holds, the stage of an allocation that does not exit."""
NOMINATED = frozenset({Stage.NOMINATED, Stage.RESTORE_PENDING, Stage.UNPAUSE_PENDING})
SUSPENDED = frozenset({Stage.PAUSED, Stage.OFFLOADED})
