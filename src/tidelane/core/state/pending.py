"""Jobs that are ready to start, in classes of equal requests, and why each class waits.

When the head of a class does not fit, neither do the others, so a cycle costs as much for fifty
thousand pending jobs as for fifty.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from tidelane.core.state.queues import QuotaAccount
from tidelane.core.state.resources import Placement
from tidelane.model.amounts import Span
from tidelane.model.records import Workload
from tidelane.model.shape import Shape
from tidelane.model.units import NEVER

NUMBER = attrgetter("number")


class Priority(NamedTuple):
    """Online work outranks all offline work, whatever their values."""

    online: bool
    value: int


_priority = lru_cache(maxsize=1024)(Priority)


def priority_of(workload: Workload) -> Priority:
    spec = workload.spec
    return _priority(spec.tier == "online", spec.priority)


@dataclass(eq=False, slots=True)
class Reservation:
    """Nodes and quota that are kept for a job that cannot start yet."""

    job: Workload
    since_ns: int
    wants_nodes: bool = False
    nodes: frozenset[str] = frozenset()
    """Chosen when another job first asks for room, since choosing is costly."""
    quota: dict[QuotaAccount, int] = field(default_factory=dict)
    start_ns: int = NEVER
    """When time limits make room for it; `NEVER` if a job without one is in the way."""
    planned_as_of: tuple[int, int] | None = None
    """The time, and the count of changes to nodes, at which those two were worked out."""
    overtaken: bool = False
    """A job ahead of it has started in this cycle."""
    holding: bool = False
    """It has turned a job away. From then on only a higher priority or a guarantee passes it."""
    searched: bool = False
    """Whether the costlier ways to start its job have been tried yet."""
    devices: Sequence[Placement] = ()
    """The very devices, where they are kept for a job that is being moved."""


class Cause(Enum):
    ADMISSION_HOLD = auto()
    UNSCHEDULABLE = auto()
    """The open nodes could not hold it even if they were empty."""
    QUOTA = auto()
    CANNOT_BORROW = auto()
    QUOTA_RESERVED = auto()
    NO_ROOM = auto()
    NODES_RESERVED = auto()
    DATA = auto()
    """Too few nodes hold its data yet."""


class Outcome(NamedTuple):
    """Of one attempt to schedule."""

    blocked: Cause | None = None
    account: QuotaAccount | None = None
    """The limit that was in the way."""
    reservation: Reservation | None = None
    """The reservation that was in the way."""


SCHEDULED = Outcome()


class SchedulingKey(NamedTuple):
    """All that decides whether a job can start, but for the length of its time limit."""

    priority: Priority
    interactive: bool
    queue: str
    owner: str
    shape: Shape
    nodes: Span
    within: str | None
    preemption: str
    by_admin: bool
    offload: str
    time_limited: bool
    start_on: str
    data: tuple[str, ...]
    carries_checkpoints: bool


def scheduling_key(workload: Workload) -> SchedulingKey:
    job = workload.job
    return SchedulingKey(
        priority_of(workload),
        job.idle_timeout is not None,
        job.queue,
        workload.owner,
        workload.shape,
        job.nodes,
        job.within,
        job.preemption,
        workload.by_admin and job.preemption == "never",
        job.offload,
        job.max_duration is not None,
        "" if workload.attempt else workload.start_on,
        job.data,
        job.checkpoints is not None,
    )


@dataclass(eq=False, slots=True)
class PendingClass:
    key: SchedulingKey
    jobs: list[Workload] = field(default_factory=list)
    """Oldest first."""
    outcome: Outcome = SCHEDULED
    """Of the last attempt to schedule its head. This is what `why` reports."""
    reservation: Reservation | None = None

    @property
    def head(self) -> Workload:
        return self.jobs[0]


class PendingQueue:
    def __init__(self) -> None:
        self.classes: dict[SchedulingKey, PendingClass] = {}
        self.class_of: dict[str, PendingClass] = {}
        self.untried: dict[PendingClass, None] = {}
        """Classes with a newcomer that might start although nothing has come free."""
        self.emptied: dict[SchedulingKey, PendingClass] = {}
        """Kept to the end of the step, so that a roll-back restores a class as it was."""

    def __len__(self) -> int:
        return len(self.class_of)

    def add(self, job: Workload) -> None:
        if job.id in self.class_of:
            return
        key = scheduling_key(job)
        if (alike := self.classes.get(key)) is None:
            alike = self.classes[key] = self.emptied.get(key) or PendingClass(key)
        self.class_of[job.id], jobs = alike, alike.jobs
        if jobs and job.number > jobs[-1].number:
            jobs.append(job)
        else:
            insort(jobs, job, key=NUMBER)
        if key.time_limited or jobs[0] is job:
            self.untried[alike] = None

    def discard(self, job: Workload) -> bool:
        """Returns whether it was the head of its class."""
        if (alike := self.class_of.pop(job.id, None)) is None:
            return False
        jobs = alike.jobs
        place = 0 if jobs[0].id == job.id else bisect_left(jobs, job.number, key=NUMBER)
        while jobs[place].id != job.id:  # A dry run's stand-in has its original's number.
            place += 1
        del jobs[place]
        if not jobs:
            self.emptied[alike.key] = self.classes.pop(alike.key)
        return place == 0

    def discard_numbers(self, numbers: range) -> None:
        """Take out a run of jobs, such as an array's, without a search for each."""
        for alike in list(self.classes.values()):
            start = bisect_left(alike.jobs, numbers.start, key=NUMBER)
            stop = bisect_left(alike.jobs, numbers.stop, key=NUMBER)
            for job in alike.jobs[start:stop]:
                del self.class_of[job.id]
            del alike.jobs[start:stop]
            if not alike.jobs:
                self.emptied[alike.key] = self.classes.pop(alike.key)
