"""What the core decides."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from tidelane.model.errors import TidelaneError
from tidelane.model.records import Record
from tidelane.model.views import Applied


class Change(Struct, frozen=True, gc=False):
    """One record before and after. None before is a new record, None after a dropped one."""

    before: Record | None
    after: Record | None

    @property
    def record(self) -> Record:
        record = self.after or self.before
        assert record is not None
        return record


class EventReason(StrEnum):
    SUBMITTED = "submitted"
    STARTED = "started"
    READY = "ready"
    PAUSED = "paused"
    RESUMED = "resumed"
    RESIZED = "resized"
    OFFLOADED = "offloaded"
    WARNED = "warned"
    EVICTED = "evicted"
    FINISHED = "finished"
    FAILED = "failed"
    ROLLED_BACK = "rolled_back"
    UNDELIVERED = "undelivered"


class TimelineEvent(Struct, frozen=True, omit_defaults=True, gc=False):
    """A line of a workload's timeline."""

    time_ns: int
    event: EventReason
    workload: str
    name: str
    """The workload's name, or `name/3` for a replica."""
    gpus: dict[str, tuple[int, ...]] = {}
    reason: str = ""
    took_ns: int = 0
    """From the order to its observed effect."""
    lost_gpu_ns: int = 0
    """GPU time since the last checkpoint that an eviction threw away."""


Answer = tuple[Applied, ...] | TidelaneError | None


@dataclass
class Decision:
    """The result of one step."""

    changes: list[Change] = field(default_factory=list)
    timeline: list[TimelineEvent] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    """One for each event, in order."""
