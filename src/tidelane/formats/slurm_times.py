"""Points in time as Slurm's `--begin` takes them, into the `begin` of a job spec."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

_DELAY = re.compile(r"now(?:\+(\d{1,9})(?:(second|minute|hour|day|week)s?)?)?")
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_DAYS_AHEAD = {"today": 0, "tomorrow": 1}
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M%p", "%I:%M:%S%p")
_DATES = ("%m%d%y", "%m/%d/%y", "%m.%d.%y")


def parse_start(text: str, now: datetime) -> str:
    """A delay, or a time with its offset. A `now` without a time zone is in this machine's."""
    plain = text.strip().lower().replace(" ", "")
    if delay := _DELAY.fullmatch(plain):
        return f"{delay[1] or 0}{(delay[2] or 's')[0]}"
    if moment := _moment(plain, now.replace(tzinfo=None)):
        with suppress(ValueError, OverflowError):
            local = moment.replace(tzinfo=moment.tzinfo or now.tzinfo)
            return (local if local.tzinfo else local.astimezone()).isoformat(timespec="seconds")
    raise ValueError(
        f"{text[:40]!r} is not a time. Write now+2hours, 22:00, tomorrow or 2027-03-29T22:00."
    )


def _moment(plain: str, now: datetime) -> datetime | None:
    if plain in _DAYS_AHEAD:
        return datetime.combine(now.date() + timedelta(days=_DAYS_AHEAD[plain]), time())
    read = _read(plain, _TIMES)
    if hour := time(_NAMED_HOURS[plain]) if plain in _NAMED_HOURS else read and read.time():
        today = datetime.combine(now.date(), hour)
        return today if today > now else today + timedelta(days=1)
    with suppress(ValueError):
        return datetime.fromisoformat(plain.upper())
    return _read(plain, (*_DATES, *(f"{day}-{hour}" for day in _DATES for hour in _TIMES)))


def _read(plain: str, patterns: tuple[str, ...]) -> datetime | None:
    for pattern in patterns:
        with suppress(ValueError):
            return datetime.strptime(plain, pattern)
    return None
