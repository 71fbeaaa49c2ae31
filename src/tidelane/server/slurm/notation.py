"""Times, sizes and lists as Slurm prints and reads them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, time, timedelta, tzinfo
from itertools import groupby
from operator import itemgetter

from tidelane.formats import hostlists
from tidelane.model.errors import Refused
from tidelane.model.units import SECOND

NULL = "(null)"

_RELATIVE = re.compile(r"now(?:([+-]\d{1,9})(?:(second|minute|hour|day|week)s?)?)?")
_DAYS = ("%m/%d/%y", "%m.%d.%y", "%m%d%y")


def short_duration(ns: int | None) -> str:
    """`0:07`, `1:30:00` or `1-02:00:00`, as in `squeue`."""
    if ns is None:
        return "UNLIMITED"
    minutes, seconds = divmod(ns // SECOND, 60)
    if minutes < 60:
        return f"{minutes}:{seconds:02}"
    return duration(ns) if minutes >= 24 * 60 else duration(ns).removeprefix("0")


def duration(ns: int | None) -> str:
    """`00:00:07` or `1-02:00:00`, as in `sacct` and `scontrol`."""
    if ns is None:
        return "UNLIMITED"
    minutes, seconds = divmod(ns // SECOND, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:{seconds:02}"


def moment(ns: int | None, zone: tzinfo, unknown: str = "Unknown") -> str:
    return unknown if ns is None else datetime.fromtimestamp(ns // SECOND, zone).isoformat()[:19]


def parse_moment(option: str, text: str, now_ns: int, zone: tzinfo) -> int:
    now, plain = datetime.fromtimestamp(now_ns // SECOND, zone), text.strip().lower()
    with suppress(ValueError, OverflowError):
        if relative := _RELATIVE.fullmatch(plain):
            shift = timedelta(**{f"{relative[2] or 'second'}s": int(relative[1] or 0)})
            return now_ns + int(shift.total_seconds()) * SECOND
        if plain in ("today", "midnight") or re.fullmatch(r"\d\d:\d\d(:\d\d)?", plain):
            hour = time.fromisoformat(plain) if ":" in plain else time()
            return int(datetime.combine(now.date(), hour, zone).timestamp()) * SECOND
        return int(_date(plain).replace(tzinfo=zone).timestamp()) * SECOND
    raise Refused(f"--{option}: {text[:40]!r} is not a time. Write now-2days or 2027-03-29T22:00.")


def _date(text: str) -> datetime:
    for pattern in _DAYS:
        with suppress(ValueError):
            return datetime.strptime(text, pattern)
    return datetime.fromisoformat(text.upper())


def size(mib: int) -> str:
    """`100M`, `2G` or `62.50G`. Slurm goes to the next unit only while that loses nothing."""
    amount, units = float(mib), "MGTP"
    while amount >= 1024 and amount % 512 == 0 and units[1:]:
        amount, units = amount / 1024, units[1:]
    return f"{amount:.{0 if amount.is_integer() else 2}f}{units[0]}" if mib else "0"


def tres(amounts: Mapping[str, object]) -> str:
    return ",".join(f"{name}={amount}" for name, amount in amounts.items() if amount)


def ranges(numbers: Iterable[int], digits: int = 0) -> str:
    """`1-3,5`."""
    runs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join("-".join(f"{n:0{digits}}" for n in sorted({s[0], s[-1]})) for s in spans)


def host_order(host: str) -> tuple[str, int, int]:
    """Its stem, the width to which its number is padded, and that number or -1."""
    stem = host.rstrip("0123456789")
    digits = host[len(stem) :]
    if not 0 < len(digits) <= 12:
        return host, 0, -1
    return stem, len(digits), int(digits)


def hostlist(hosts: Iterable[str]) -> str:
    """`n[1-3],x[01-02]`, in the order given."""
    parts = []
    for (stem, numbered), group in groupby(map(host_order, hosts), lambda h: (h[0], h[2] >= 0)):
        alike = list(group)
        if not numbered:
            parts += [stem] * len(alike)
            continue
        padded = {digits: digits for _, digits, number in alike if digits > len(str(number))}
        widths = groupby(((padded.get(digits, 0), n) for _, digits, n in alike), itemgetter(0))
        spans = ",".join(ranges((number for _, number in run), digits) for digits, run in widths)
        parts.append(f"{stem}[{spans}]" if alike[1:] else stem + spans)
    return ",".join(parts)


def parse_hosts(text: str) -> list[str]:
    try:
        return hostlists.expand(text)
    except ValueError as error:
        raise Refused(str(error)) from None
