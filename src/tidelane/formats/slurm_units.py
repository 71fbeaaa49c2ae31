"""Times and sizes as Slurm writes them. Each reader raises `ValueError`."""

import re

from tidelane.model.units import DAY, HOUR, MINUTE, SECOND

_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,7}(?::\d{1,7}){0,2})")
_SIZE = re.compile(r"(\d{1,12})(?:([kmgt])b?)?", re.IGNORECASE)


def parse_time(text: str) -> int:
    """Nanoseconds. A bare number is minutes; after a count of days it is hours."""
    if not (match := _TIME.fullmatch(text)):
        raise ValueError(
            f"{text[:40]!r} is not a time. Write minutes, minutes:seconds, "
            "hours:minutes:seconds or days-hours:minutes:seconds."
        )
    parts = [int(part) for part in match[2].split(":")]
    units = (HOUR, MINUTE, SECOND) if match[1] or len(parts) == 3 else (MINUTE, SECOND)
    return int(match[1] or 0) * DAY + sum(n * unit for n, unit in zip(parts, units, strict=False))


def parse_limit(text: str) -> int | None:
    """A time limit, rounded up to a minute as Slurm does; None for no limit."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    return -(-parse_time(text) // MINUTE) * MINUTE or None


def parse_memory(text: str) -> int:
    """MiB, which is also what a bare number counts."""
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a size. Write a whole number with K, M, G or T.")
    kib = int(match[1]) << 10 * "kmgt".index((match[2] or "m").lower())
    return -(-kib // 1024)
