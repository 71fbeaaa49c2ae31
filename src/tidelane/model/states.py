"""The states of workloads and allocations, and the one table of what each state holds."""

from enum import StrEnum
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
    """Where an allocation is in its life."""

    RESERVED = "reserved"
    """Its room is kept while others leave it. The agent has not heard of it."""
    STARTING = "starting"
    RUNNING = "running"
    HELD = "held"
    """Paused by its owner, so it keeps everything."""
    PAUSING = "pausing"
    PAUSED = "paused"
    """Paused by the core. The node's own reflex pauses are too short to be a stage."""
    UNPAUSING = "unpausing"
    """Paused, with its compute kept for it while others leave."""
    OFFLOADING = "offloading"
    OFFLOADED = "offloaded"
    RECALLED = "recalled"
    """Offloaded, with its room kept while others leave it."""
    RESTORING = "restoring"
    STOPPING = "stopping"
    DISCARDING = "discarding"
    """Stopping while offloaded."""
    UNLOADING = "unloading"
    """Stopping while paused."""
    STUCK = "stuck"
    """Long past its order to stop. No plan counts on its room any more."""
    STUCK_OFFLOADED = "stuck offloaded"
    STUCK_PAUSED = "stuck paused"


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


class Hold(NamedTuple):
    compute: bool = False
    """The GPUs' time. Whoever holds this keeps others from it, and is charged for it."""
    gpu_memory: bool = False
    host: bool = False
    """CPU, host memory and named resources."""
    parking: bool = False
    """Host memory for the GPU state and, without `gpu_memory`, a residue on each card."""


NOTHING = Hold()
EVERYTHING = Hold(compute=True, gpu_memory=True, host=True)
RESIDENT = Hold(gpu_memory=True, host=True)
PARKED = Hold(host=True, parking=True)
IN_TRANSIT = Hold(compute=True, gpu_memory=True, host=True, parking=True)


class Terms(NamedTuple):
    now: Hold
    """What it holds until a change is observed."""
    planned: Hold
    """What it will hold once the order in force is carried out."""
    goal: Goal | None


TERMS = {
    Stage.RESERVED: Terms(NOTHING, EVERYTHING, None),
    Stage.STARTING: Terms(EVERYTHING, EVERYTHING, Goal.RUN),
    Stage.RUNNING: Terms(EVERYTHING, EVERYTHING, Goal.RUN),
    Stage.HELD: Terms(EVERYTHING, EVERYTHING, Goal.PAUSE),
    Stage.PAUSING: Terms(EVERYTHING, RESIDENT, Goal.PAUSE),
    Stage.PAUSED: Terms(RESIDENT, RESIDENT, Goal.PAUSE),
    Stage.UNPAUSING: Terms(RESIDENT, EVERYTHING, Goal.PAUSE),
    Stage.OFFLOADING: Terms(IN_TRANSIT, PARKED, Goal.OFFLOAD),
    Stage.OFFLOADED: Terms(PARKED, PARKED, Goal.OFFLOAD),
    Stage.RECALLED: Terms(PARKED, IN_TRANSIT, Goal.OFFLOAD),
    Stage.RESTORING: Terms(IN_TRANSIT, EVERYTHING, Goal.RUN),
    Stage.STOPPING: Terms(EVERYTHING, NOTHING, Goal.STOP),
    Stage.DISCARDING: Terms(PARKED, NOTHING, Goal.STOP),
    Stage.UNLOADING: Terms(RESIDENT, NOTHING, Goal.STOP),
    Stage.STUCK: Terms(EVERYTHING, EVERYTHING, Goal.STOP),
    Stage.STUCK_OFFLOADED: Terms(PARKED, PARKED, Goal.STOP),
    Stage.STUCK_PAUSED: Terms(RESIDENT, RESIDENT, Goal.STOP),
}

LEAVING = frozenset(stage for stage, terms in TERMS.items() if terms.goal is Goal.STOP)
STUCK_WITH = {TERMS[s].now: s for s in LEAVING if TERMS[s].now == TERMS[s].planned}
"""By what it holds, the stage of an allocation that does not exit."""
AWAITING_ROOM = frozenset({Stage.RESERVED, Stage.RECALLED, Stage.UNPAUSING})
SET_ASIDE = frozenset({Stage.PAUSED, Stage.OFFLOADED})
