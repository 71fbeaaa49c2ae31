"""Days, months and years as they pass in a time zone. Moments are nanoseconds since 1970."""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tidelane.model.units import SECOND, parse_duration

Period = Literal["day", "week", "month", "quarter", "year"]

_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEARS = range(1971, 2200)
MAX_CRON_LENGTH = 512
_CRON_NAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def zone_of(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name[:64]!r} is not a time zone. Write UTC or Europe/Berlin.") from None


def parse_moment(text: str, zone: tzinfo) -> int:
    """Read `2026-03`, `2026-03-29` or `2026-03-29T12:00`, in `zone` unless it gives an offset."""
    plain = text.strip()
    try:
        moment = datetime.fromisoformat(f"{plain}-01" if re.fullmatch(r"\d+-\d+", plain) else plain)
    except ValueError:
        moment = datetime.min
    if moment.year not in _YEARS:
        raise ValueError(f"{text[:64]!r} is not a date. Write 2026-03-29 or 2026-03-29T12:00.")
    return _ns(moment if moment.tzinfo else moment.replace(tzinfo=zone))


def is_moment(text: str) -> bool:
    """As against a duration."""
    return bool(re.match(r"\s*\d{4}-\d\d(?!:)", text))


def parse_begin(text: str, now_ns: int, zone: tzinfo) -> int:
    """Read a moment, or a delay from now such as `2h`."""
    if is_moment(text):
        return parse_moment(text, zone)
    try:
        return now_ns + parse_duration(text)
    except ValueError:
        raise ValueError(
            f"{text[:64]!r} is neither a delay nor a time. Write 2h or 2027-03-29T22:00+02:00."
        ) from None


def next_cron_match(cron: str, after_ns: int, zone: tzinfo) -> int:
    """As Debian's cron has it, where clocks change too."""
    from cronsim import CronSim, CronSimError

    fields = _CRON_NAMES.get(cron.strip().lower(), cron)
    try:
        if len(fields.split()) != 5 or len(fields) > MAX_CRON_LENGTH:
            raise CronSimError("it needs five short fields")
        return _ns(next(CronSim(fields, datetime.fromtimestamp(after_ns // SECOND, zone))))
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f"{cron[:64]!r} is not a schedule ({str(error).lower() or 'it never comes'}). "
            'Write minute, hour, day, month and weekday, such as "0 2 * * *".'
        ) from None


def format_moment(at_ns: int, zone: tzinfo) -> str:
    return datetime.fromtimestamp(at_ns // SECOND, zone).isoformat()


def period_around(at_ns: int, period: Period, zone: tzinfo) -> tuple[int, int]:
    """Its start, and the start of the next. Weeks begin on Monday."""
    day = datetime.fromtimestamp(at_ns // SECOND, zone).date()
    if months := _MONTHS.get(period):
        index = (day.year * 12 + day.month - 1) // months * months
        first, following = (date(i // 12, i % 12 + 1, 1) for i in (index, index + months))
    else:
        first = day - timedelta(days=day.weekday() if period == "week" else 0)
        following = first + timedelta(days=7 if period == "week" else 1)
    start_ns, end_ns = (
        _ns(datetime(d.year, d.month, d.day, tzinfo=zone)) for d in (first, following)
    )
    # Where clocks go back just after midnight, an hour of the new day bears the old date.
    return (
        (start_ns, end_ns) if at_ns < end_ns else (end_ns, period_around(end_ns, period, zone)[1])
    )


def period_edges(start_ns: int, end_ns: int, period: Period | None, zone: tzinfo) -> list[int]:
    """A span's two ends, and every start of a period between them."""
    edges = [start_ns]
    while period and (edge_ns := period_around(edges[-1], period, zone)[1]) < end_ns:
        edges.append(edge_ns)
    return [*edges, end_ns]


def _ns(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000
