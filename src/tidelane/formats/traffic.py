"""A service's traffic over time, from a table of times and amounts."""

import csv
from dataclasses import dataclass
from math import isfinite
from pathlib import Path

from tidelane.formats.text import MIB, place_of, read_text
from tidelane.model.errors import Problem, Refused

LARGEST_FILE_BYTES = 64 * MIB


@dataclass(frozen=True)
class Series:
    """Points in order of time, the first at 0 s. It is linear between them."""

    times_s: tuple[float, ...]
    values: tuple[float, ...]


def read_traffic(path: Path) -> Series:
    points = []
    for line, row in enumerate(csv.reader(read_text(path, LARGEST_FILE_BYTES).splitlines()), 1):
        try:
            time_s, value = map(float, row)
            if not (isfinite(time_s) and isfinite(value) and value >= 0):
                raise ValueError
            points.append((time_s, value))
        except ValueError:
            if points and any(row):
                message = 'expected seconds and an amount of 0 or more, like "3600,120".'
                raise Refused(Problem(message, place=f"{place_of(path)}:{line}")) from None
    if not points:
        raise Refused(Problem('it has no rows like "3600,120".', place=place_of(path)))
    points.sort()
    return Series(tuple(t - points[0][0] for t, _ in points), tuple(v for _, v in points))
