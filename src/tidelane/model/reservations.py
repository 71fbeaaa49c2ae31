"""Advance reservations as they are stored and shown."""

from dataclasses import dataclass
from enum import StrEnum

from tidelane.model.records import Record
from tidelane.model.specs.reservation import ReservationSpec


class ReservationState(StrEnum):
    UPCOMING = "upcoming"
    ACTIVE = "active"
    ENDED = "ended"


class AdvanceReservation(Record, frozen=True):
    """What a `type: reservation` has come to. Its id is its name.

    It is not the `Reservation` that the scheduler makes for the first job that cannot start.
    """

    spec: ReservationSpec
    start_ns: int
    end_ns: int
    applied_ns: int
    """When it was last changed by an admin."""
    created_ns: int
    nodes: tuple[str, ...] = ()
    state: ReservationState = ReservationState.UPCOMING

    @property
    def is_maintenance(self) -> bool:
        return self.spec.queue is None

    @property
    def title(self) -> str:
        kind = "maintenance" if self.is_maintenance else "reservation"
        return f"{kind} {self.id}" + (f" ({self.spec.reason})" if self.spec.reason else "")

    def overlaps(self, other: "AdvanceReservation") -> bool:
        return self.id != other.id and self.start_ns < other.end_ns and other.start_ns < self.end_ns


@dataclass(frozen=True)
class ReservationView:
    name: str
    queue: str | None
    """None for maintenance."""
    reason: str
    state: str
    """upcoming, active or ended."""
    starts_at: float
    ends_at: float | None
    nodes: list[str]
    gpus: int
    """On those of its nodes that can take work."""
    missing_gpus: int
    """How many fewer that is than it asks for."""
    to_leave: list[str]
    """The workloads on its nodes that may not stay once it has begun."""
