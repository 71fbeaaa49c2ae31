"""Amounts as people write them, and as the integers that everything else computes with."""

import re
from decimal import Decimal

MILLISECOND = 1_000_000
SECOND = 1_000 * MILLISECOND
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NEVER = 2**63 - 1

WHOLE_GPU = 1000
GIB = 1024

_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"
_TIME_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "ms": MILLISECOND, "m": MINUTE, "s": SECOND}
_TIME_PART = re.compile(rf"({_NUMBER})\s*({'|'.join(_TIME_UNITS)})\s*")
_SPELLED_OUT = re.compile(r"(?:week|day|hour|hr|minute|min|second|sec)s?(?![a-z])")
_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)")
_SIZE = re.compile(rf"({_NUMBER})\s*([kmgt])i?b?")
_SIZE_UNITS = {"k": Decimal(1) / 1024, "m": Decimal(1), "g": Decimal(GIB), "t": Decimal(GIB**2)}
_MAX_NS = 100 * 365 * DAY
_MAX_MIB = GIB**3


def _plain(text: str) -> str:
    """`0,5` is a half. `1,000` has two readings, so it keeps its comma and is refused."""
    return re.sub(r"(?<=\d),(?=\d\d?(?!\d))", ".", text.strip().lower())


def parse_duration(text: str) -> int:
    """Read `90s`, `1h30m`, `2 hours` or `1:30:00` as nanoseconds."""
    plain = _SPELLED_OUT.sub(lambda unit: unit[0][0], _plain(text))
    if plain == "0":
        return 0
    if clock := _CLOCK.fullmatch(plain):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return days * DAY + hours * HOUR + minutes * MINUTE + seconds * SECOND
    if not plain or _TIME_PART.sub("", plain):
        raise ValueError(f"{text!r} is not a duration. Write it with a unit: 90s, 10m, 1h30m, 7d.")
    total = sum(int(Decimal(n) * _TIME_UNITS[unit]) for n, unit in _TIME_PART.findall(plain))
    if total > _MAX_NS:
        raise ValueError(f"{text!r} is above the limit of 100 years.")
    return total


def format_duration(ns: int) -> str:
    """The text that `parse_duration` reads back as exactly `ns`."""
    parts = []
    for unit in "dhm":
        count, ns = divmod(ns, _TIME_UNITS[unit])
        if count:
            parts.append(f"{count}{unit}")
    if ns or not parts:
        parts.append(f"{(Decimal(ns) / SECOND).normalize():f}s")
    return "".join(parts)


def roughly(ns: int) -> str:
    """A duration for a sentence or a table, to its two largest units."""
    step = HOUR if ns >= DAY else MINUTE if ns >= HOUR else SECOND
    return format_duration(max(0, round(ns / step)) * step)


def parse_size(text: str) -> int:
    """Read `512MiB`, `64GiB` or `64G` as MiB. Every unit is binary, as in Slurm."""
    plain = _plain(text)
    if plain == "0":
        return 0
    if not (size := _SIZE.fullmatch(plain)):
        raise ValueError(f"{text!r} is not a size. Write it with a unit: 512MiB, 64GiB, 2TiB.")
    mib = Decimal(size[1]) * _SIZE_UNITS[size[2]]
    if mib > _MAX_MIB:
        raise ValueError(f"{text!r} is above the limit of 1024TiB.")
    return int(mib.to_integral_value("ROUND_CEILING"))


def format_size(mib: int) -> str:
    for unit, scale in (("TiB", GIB**2), ("GiB", GIB)):
        if mib and mib % scale == 0:
            return f"{mib // scale}{unit}"
    return f"{mib}MiB"


def parse_milli(text: str) -> int:
    """Read `8`, `0.5` or `500m` as thousandths."""
    plain = _plain(text)
    if not re.fullmatch(rf"(?:{_NUMBER}|\.\d{{1,9}})m?", plain):
        raise ValueError(f"{text!r} is not an amount. Write a number such as 4 or 0.5.")
    milli = Decimal(plain[:-1]) if plain.endswith("m") else Decimal(plain) * 1000
    if milli != int(milli):
        raise ValueError(f"{text!r} is finer than a thousandth. Round it to three decimals.")
    if milli > 10**9:
        raise ValueError(f"{text!r} is above the limit of a million.")
    return int(milli)


def format_milli(milli: int) -> int | float:
    return milli // 1000 if milli % 1000 == 0 else milli / 1000


def counted(count: int | float, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
