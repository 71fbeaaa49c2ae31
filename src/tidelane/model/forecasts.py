"""What is expected of a service's demand. Every amount is in replicas."""

from dataclasses import dataclass
from math import sqrt
from typing import Any

from msgspec import Struct

from tidelane.model.events import Event
from tidelane.model.units import SECOND

SAMPLE_NS = 5 * SECOND
"""The finest step of a demand history, and the time over which a trend is taken."""


class Margin(Struct, frozen=True, omit_defaults=True):
    """How far demand may get ahead while a replica is on its way."""

    trend: float = 0
    """How many times the latest rise is expected to repeat."""
    steepest: float = 0
    """The largest rise on record, beyond which no trend is followed."""
    spread: float = 0
    """Errors grow with the square root of demand, as they do for independent arrivals."""

    def above(self, demand: float, rise: float, floor: float) -> float:
        expected = max(demand + min(self.trend * rise, self.steepest), floor)
        return expected + self.spread * sqrt(expected + 1)


class Window(Struct, frozen=True, array_like=True):
    from_ns: int
    until_ns: int
    replicas: float


class Forecast(Event, frozen=True):
    """It replaces the service's last one."""

    service: str
    wake: Margin = Margin()
    start: Margin = Margin()
    floors: tuple[Window, ...] = ()
    """Rises that are nearly certain to come."""
    booked: tuple[Window, ...] = ()
    """What the service's schedule asks for."""
    ceilings: tuple[Window, ...] = ()
    """An upper quantile, for ways of adding capacity that take minutes."""
    worst: float = 0
    """The highest demand on record, with the steepest rise within a cold start on top."""


@dataclass(frozen=True)
class Point:
    time_s: float
    expected: float
    upper: float


@dataclass(frozen=True)
class Lead:
    way: str
    seconds: float
    replicas: int
    """What must be there by then."""


@dataclass(frozen=True)
class TrackRecord:
    """Predictions of one step ahead, each made from only what was known before."""

    predictions: int
    quantile: float
    covered: float
    """The part of the time that demand stayed below the upper quantile."""
    loss: float
    """The mean pinball loss; lower is better."""
    loss_of_last_value: float
    loss_of_yesterday: float


@dataclass(frozen=True)
class ForecastView:
    service: str
    demand: float
    serving: int
    warm: int
    asleep: int
    following: bool
    """False while it only reacts, for want of history or because it has predicted badly."""
    leads: list[Lead]
    history: list[tuple[float, float]]
    """Seconds since 1970, and the peak of the five minutes from then."""
    prediction: list[Point]
    track_record: TrackRecord | None
    trouble: str = ""
    """Why its `demand_query` gives nothing."""


@dataclass(frozen=True)
class Snapshot:
    specs: list[dict[str, Any]]
    traffic: dict[str, list[tuple[float, float]]]
    """The files that the specs name: seconds, and concurrent requests."""
