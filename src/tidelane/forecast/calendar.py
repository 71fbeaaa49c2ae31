"""A service's schedule as windows of time."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from tidelane.model.forecasts import Window
from tidelane.model.specs.scaling import DAYS, Booking, moment
from tidelane.model.units import DAY, SECOND

AHEAD_DAYS = 2


def booked_windows(schedule: Sequence[Booking], now_ns: int) -> list[Window]:
    """Those that are open or open soon. Times are since 1970."""
    return sorted(
        (
            Window(from_ns, from_ns + booking.lasts, booking.replicas)
            for booking in schedule
            for begins in _beginnings(booking, now_ns)
            if now_ns < (from_ns := int(begins.timestamp()) * SECOND) + booking.lasts
            if from_ns < now_ns + AHEAD_DAYS * DAY
        ),
        key=lambda window: window.from_ns,
    )


def _beginnings(booking: Booking, now_ns: int) -> Iterator[datetime]:
    zone, at = ZoneInfo(booking.timezone), moment(booking.at)
    if isinstance(at, datetime):
        yield at.replace(tzinfo=at.tzinfo or zone)
        return
    today = datetime.fromtimestamp(now_ns // SECOND, zone).date()
    for offset in range(-min(booking.lasts // DAY, 7) - 1, AHEAD_DAYS + 1):
        day = today + timedelta(days=offset)
        if DAYS[day.weekday()] in booking.days:
            yield datetime.combine(day, at, zone)
