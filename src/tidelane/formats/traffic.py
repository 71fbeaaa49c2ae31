"""A service's traffic over time, from a table of times and amounts or a log of requests."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tidelane.formats.tables import Column, Table, read_table
from tidelane.formats.text import MIB
from tidelane.model.errors import Problem, Refused

MAX_FILE_BYTES = 64 * MIB
MAX_SPAN_S = 400 * 86_400
BIN_S = 10
"""A log of single requests is counted in bins of this length."""
MAX_AMOUNT = 1e15
_YEAR_2001_S = 1e9
_TIMES = ("time_s", "time", "timestamp", "datetime", "date", "seconds")
_AMOUNTS = ("requests", "demand", "value", "tokens", "rps", "qps")
_OF_ONE_REQUEST = ("contexttokens", "generatedtokens", "request_tokens", "request_id")


@dataclass(frozen=True)
class Series:
    """Points in order of time, the first at 0 s. It is linear between them."""

    times_s: tuple[float, ...]
    values: tuple[float, ...]
    began_s: float | None = None
    """The first point's time since 1970, if the file gave dates."""


def read_traffic(path: Path) -> Series:
    table = read_table(path, MAX_FILE_BYTES, (*_TIMES, *_AMOUNTS))
    clock = table.find(*_TIMES) or next(
        (column for column in table.columns if column.holds_dates), table.columns[0]
    )
    others = [column for column in table.columns if column is not clock]
    if not others and not clock.holds_dates and clock.name not in _TIMES:
        message = 'it has only one column. Give each row a time and an amount, like "3600,120".'
        raise Refused(Problem(message, place=table.source))
    if not others or (table.find(*_OF_ONE_REQUEST) and not table.find("requests")):
        points = _counted(clock.times_s())
    else:
        points = _summed(clock.times_s(), _amounts(table, others))
    if not points:
        raise Refused(Problem('it has no rows like "3600,120".', place=table.source))
    order = sorted(points)
    if order[-1] - order[0] > MAX_SPAN_S:
        message = "it spans more than the limit of 400 days. Give its times in seconds, or cut it."
        raise Refused(Problem(message, place=table.source))
    return Series(
        tuple(time_s - order[0] for time_s in order),
        tuple(points[time_s] for time_s in order),
        order[0] if order[0] > _YEAR_2001_S else None,
    )


def _amounts(table: Table, others: list[Column]) -> Column:
    numeric = [column for column in others if column.holds_numbers] or others[:1]
    if column := table.find(*_AMOUNTS) or (numeric[0] if len(numeric) == 1 else None):
        return column
    message = f'it has {len(numeric)} columns of numbers. Name the one with the demand "requests".'
    raise Refused(Problem(message, place=table.source))


def _summed(times_s: list[float], amounts: Column) -> dict[float, float]:
    """A blank is a gap. Rows with one time are parts of one point, unless they are repeats."""
    parts: dict[float, list[float]] = {}
    for row, (time_s, value) in enumerate(zip(times_s, amounts.optional_numbers(), strict=True)):
        if value is not None:
            if not 0 <= value <= MAX_AMOUNT:
                raise amounts.refuse(row, f"{value:g} is not a demand. Write 0 to 1e15.")
            parts.setdefault(time_s, []).append(value)
    return {time_s: sum(set(values)) for time_s, values in parts.items()}


def _counted(times_s: list[float]) -> dict[float, float]:
    counts = Counter(time_s // BIN_S * BIN_S for time_s in times_s)
    # The line between two bins must not run above the empty ones between them.
    first_s, last_s = min(counts), max(counts)
    beside = {time_s + step for time_s in counts for step in (-BIN_S, 0, BIN_S)}
    return {time_s: float(counts[time_s]) for time_s in beside if first_s <= time_s <= last_s}
