"""The fields that say how many replicas a service gets."""

import re
from datetime import datetime, time
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tidelane.model.amounts import Span
from tidelane.model.specs.fields import Count, Nanoseconds, Range, Section, Text
from tidelane.model.units import MINUTE

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS: tuple[Day, ...] = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


def parse_share(value: object) -> object:
    percent = isinstance(value, str) and re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", value)
    return float(percent[1]) / 100 if percent else value


def _days(value: object) -> object:
    if not isinstance(value, str):
        return value
    if span := re.fullmatch(r"({0})(?:\.\.|-)({0})".format("|".join(DAYS)), value.lower()):
        week = (DAYS * 2)[DAYS.index(span[1]) :]
        return week[: week.index(span[2]) + 1]
    return [value.lower()]


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name[:60]!r} is not a time zone. Write one like Asia/Tokyo.") from None
    return name


def moment(text: str) -> time | datetime:
    try:
        if re.fullmatch(r"\d?\d:\d\d(:\d\d)?", text):
            return time.fromisoformat(text.zfill(5))
        return datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f'{text[:60]!r} is not a time. Write "09:00" or "2027-03-01 09:00".'
        ) from None


def _check_moment(text: str) -> str:
    moment(text)
    return text


class Booking(Section):
    """Replicas for an event that is known ahead."""

    at: Annotated[Text, AfterValidator(_check_moment)]
    """A time of day, or a date and time for a single event."""
    lasts: Nanoseconds
    replicas: Count
    days: Annotated[tuple[Day, ...], BeforeValidator(_days)] = DAYS
    """`mon..fri`, or a list."""
    timezone: Annotated[Text, AfterValidator(_zone)] = "UTC"


class ScalingFields(Section):
    replicas: Range = Span(1, 1)
    """How many replicas it may have. Within a range they follow demand."""
    concurrency: Annotated[int, Field(ge=1, le=100_000, strict=True)] = 8
    """Requests that one replica takes at once."""
    ttft: Nanoseconds | None = None
    """Its objective for the time to first token, at p99. A replica is filled only so far."""
    idle_timeout: Nanoseconds = MINUTE
    """How long a replica stays awake after demand last needed it."""
    max_unserved: Annotated[float, BeforeValidator(parse_share), Field(ge=0, le=1)] = 0.001
    """The share of demand that may find no replica ready: `0.001` or `0.1%`."""
    max_wait: Nanoseconds = 0
    """The latency that waiting for a replica may add, before a request counts as unserved."""
    schedule: Annotated[tuple[Booking, ...], Field(max_length=100)] = ()
    """Times at which it needs at least so many replicas."""
    demand_query: Text | None = None
    """PromQL for its requests in flight, if they do not come through the gateway."""
    spread: Text = "site"
    """A node label. While there are replicas enough, each of its values keeps one awake."""
    share_gpu: bool = True
    """Whether a quiet replica with `gpu: 1` and `gpu_memory` may share its card with others."""

    @model_validator(mode="after")
    def _bookings_fit(self) -> Self:
        if (peak := max((b.replicas for b in self.schedule), default=0)) > self.replicas.max:
            span = f"{self.replicas.min}..{peak}"
            raise ValueError(f'its schedule asks for {peak} replicas. Write "replicas: {span}".')
        return self
