"""A service's traffic over time, from a table of times and amounts or a log of requests."""

import logging
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tidelane.formats.tables import Column, Table, read_table
from tidelane.formats.text import MIB
from tidelane.model.errors import Problem, Refused
from tidelane.model.units import counted

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 * MIB
MAX_SPAN_S = 400 * 86_400
BIN_S = 10
"""A log of single requests is counted in bins of this length."""
MAX_AMOUNT = 1e15
_YEAR_2001_S = 1e9
_TIMES = ("time_s", "time", "timestamp", "datetime", "date")
_OTHER_TIMES = ("created", "created_at", "start_time", "ts", "seconds")
"""These may be the clock, unless another column has dates."""
_AMOUNTS = ("requests", "demand", "value", "tokens", "rps", "qps")
_OF_ONE_REQUEST = ("contexttokens", "generatedtokens", "request_tokens", "request_id")
_MEASURE = re.compile(
    r"latency|duration|elapsed|ttft|status|(?<!queue_)length|bytes"
    r"|(?:prompt|input|output|completion)_tokens|(?:\A|_)(?:ms|seconds|id)\Z"
)
"""Names of what a log says of each request."""
_TOTALS = ("total", "sum", "grand_total")
_SERIES = ("series", "pod", "pod_name", "instance", "replica", "container", "container_ip", "host")
_POD_NAME = re.compile(r"(.+?)_(?:\d{1,3}|(?:[a-z\d]{8,10}_)?[b-df-hj-np-tv-z2-9]{5})")
"""A StatefulSet's ordinal, or the suffixes that Kubernetes generates, which have no vowels."""
_SETTLE = (
    "Set `demand` (or --demand) to a column's name, to `sum` for all columns of numbers, "
    "or to `rows` if each row is one request."
)


@dataclass(frozen=True)
class Series:
    """Points in order of time, the first at 0 s. It is linear between them."""

    times_s: tuple[float, ...]
    values: tuple[float, ...]
    began_s: float | None = None
    """The first point's time since 1970, if the file gave dates."""


class Sample(NamedTuple):
    time_s: float
    value: float
    series: tuple[str, ...]


def read_traffic(path: Path, demand: str | None = None) -> Series:
    """`demand` is a column's name, `sum` or `rows`. Without it, the file has to show which."""
    table = read_table(path, MAX_FILE_BYTES, (*_TIMES, "seconds", *_AMOUNTS))
    clock = _clock(table)
    others = [column for column in table.columns if column is not clock]
    others = [column for column in others if not _is_row_index(column)] or others
    if not others and not clock.holds_dates and clock.name not in _TIMES + _OTHER_TIMES:
        message = 'it has only one column. Give each row a time and an amount, like "3600,120".'
        raise Refused(Problem(message, place=table.source))
    times_s = clock.times_s()
    amounts = _chosen(table, others, demand) if demand else _evident(table, others, times_s)
    if amounts and not demand:
        _warn_of_counters(amounts)
        _warn_of_unnamed_series(table, times_s)
    if amounts:
        joined = bool(demand) and len(amounts) < sum(column.holds_numbers for column in others)
        points = _summed(_samples(table, times_s, amounts, drop_repeats=not demand, joined=joined))
    else:
        points = _counted(times_s)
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


def _clock(table: Table) -> Column:
    named = table.find(*_TIMES)
    dates = next((column for column in table.columns if column.holds_dates), None)
    if named and named.name == "time" and named.holds_numbers and dates and ":" in dates.cells[0]:
        return dates  # That "time" is how long a request took.
    return named or dates or table.find(*_OTHER_TIMES) or table.columns[0]


def _is_row_index(column: Column) -> bool:
    """pandas numbers the rows in a column without a name."""
    return not column.name and all(cell == str(row) for row, cell in enumerate(column.cells))


def _chosen(table: Table, others: list[Column], demand: str) -> list[Column]:
    """The columns whose sum is the demand; none if rows are to be counted."""
    if demand.lower() == "rows":
        return []
    if demand.lower() == "sum":
        numeric = [column for column in others if column.holds_numbers]
        parts = [column for column in numeric if column.name not in _TOTALS]
        return parts or numeric or [table.need(*_AMOUNTS)]
    name = table.need(demand).name
    return [column for column in table.columns if column.name == name]


def _evident(table: Table, others: list[Column], times_s: list[float]) -> list[Column]:
    """As `_chosen`, from the names of the columns and the spacing of the rows."""
    if not others or (table.find(*_OF_ONE_REQUEST) and not table.find("requests")):
        return []
    measures = [column for column in others if _MEASURE.search(column.name)]
    if named := table.find(*_AMOUNTS):
        if measures and not _evenly_spaced(times_s):
            log.warning("%s: %s is read as the demand. %s", table.source, named.name, _SETTLE)
        return [column for column in others if column.name == named.name] or [named]
    numeric = [column for column in others if column.holds_numbers]
    if not numeric and len(others) == 1:
        numeric = others
    names = ", ".join(column.name for column in numeric[:20] if column.name) or "none named"
    if len(numeric) == 1 and not any(column is numeric[0] for column in measures):
        if numeric[0].name and not _evenly_spaced(times_s):
            log.warning("%s: %s is read as the demand. %s", table.source, names, _SETTLE)
        return numeric
    if measures and not _evenly_spaced(times_s):
        log.warning("%s: each row is read as one request. %s", table.source, _SETTLE)
        return []
    owners = {pod and pod[1] for pod in (_POD_NAME.fullmatch(c.name) for c in numeric)}
    if not measures and len(owners) == 1 and None not in owners:
        log.warning("%s: the columns %s are summed as pods. %s", table.source, names, _SETTLE)
        return numeric
    message = f"it does not show which of its columns of numbers ({names}) is the demand."
    raise Refused(Problem(f"{message} {_SETTLE}", place=table.source))


def _warn_of_counters(amounts: list[Column]) -> None:
    for column in amounts:
        if re.search(r"_(?:total|count)(?:_|\Z)", column.name):
            values = [value for value in column.optional_numbers() if value is not None]
            if len(set(values)) > 2 and values == sorted(values):
                log.warning(
                    "%s: %s only grows, like a counter, but is read as the demand. Export its "
                    "rate, or set `demand` (or --demand) to its name.",
                    column.source,
                    column.name,
                )


def _warn_of_unnamed_series(table: Table, times_s: list[float]) -> None:
    """Rows whose labels take turns may be several series that are sampled at different moments."""
    if table.find(*_SERIES):
        return
    distinct = len(set(times_s))
    for column in table.columns:
        if not column.name or column.holds_numbers or column.holds_dates:
            continue
        moments: dict[str, set[float]] = defaultdict(set)
        for label, time_s in zip(column.cells, times_s, strict=True):
            moments[label].add(time_s)
        sparse = all(1 < len(each) < distinct for each in moments.values())
        if sparse and max(map(min, moments.values())) < min(map(max, moments.values())):
            log.warning(
                "%s: its rows are read as one series. To sum a series for each value of %s, rename "
                "%s to `series`. Otherwise set `demand` (or --demand) to the demand's column.",
                table.source,
                column.name,
                column.name,
            )
            return


def _evenly_spaced(times_s: list[float]) -> bool:
    """Samples come at one interval, but for a few gaps. Requests come when they like."""
    gaps = Counter(round(later - earlier) for earlier, later in pairwise(sorted(set(times_s))))
    return not gaps or (0 not in gaps and 2 * max(gaps.values()) > gaps.total())


def _samples(
    table: Table, times_s: list[float], amounts: list[Column], *, drop_repeats: bool, joined: bool
) -> list[Sample]:
    """Series that are `joined` in one table share its clock, so none may begin late."""
    totals: dict[int, float] = defaultdict(float)
    for column in amounts:
        for row, value in enumerate(column.optional_numbers()):
            if value is not None:
                if not 0 <= value <= MAX_AMOUNT:
                    raise column.refuse(row, f"{value:g} is not a demand. Write 0 to 1e15.")
                totals[row] += value
    if joined and totals:
        began_s = min(times_s[row] for row in totals)
        totals.update({row: 0.0 for row, time_s in enumerate(times_s) if time_s < began_s})
    if blank := [row for row in range(len(times_s)) if row not in totals]:
        rows = counted(len(blank), "row")
        log.warning("%s: it has no value. Left out: %s like it.", table.place(blank[0]), rows)
    if drop_repeats and len(set(times_s)) < len(times_s):
        first: dict[tuple[str, ...], int] = {}
        cells = enumerate(zip(*(column.cells for column in table.columns), strict=True))
        if repeats := [row for row, each in cells if first.setdefault(each, row) != row]:
            log.warning(
                "%s: it repeats an earlier row. Left out: %s like it. "
                "To count every row, set `demand` (or --demand) to `%s`.",
                table.place(repeats[0]),
                counted(len(repeats), "row"),
                amounts[0].name if len(amounts) == 1 and amounts[0].name else "sum",
            )
            for row in repeats:
                totals.pop(row, None)
    labels = [column.cells for column in table.columns if column.name in _SERIES]
    return [
        Sample(times_s[row], value, tuple([cells[row] for cells in labels]))
        for row, value in totals.items()
    ]


def _summed(samples: list[Sample]) -> dict[float, float]:
    """Pods are scraped at different moments, so a sample counts until its pod's next is due."""
    series: dict[tuple[str, ...], dict[float, float]] = defaultdict(lambda: defaultdict(float))
    for sample in samples:
        series[sample.series][sample.time_s] += sample.value
    if len(series) == 1:
        return series.popitem()[1]
    gaps = sorted(b - a for points in series.values() for a, b in pairwise(sorted(points)))
    interval_s = gaps[(len(gaps) - 1) // 2] if gaps else 1.0
    changes: dict[float, float] = defaultdict(float)
    for points in series.values():
        for time_s, next_s in pairwise([*sorted(points), float("inf")]):
            on_time = next_s - time_s <= 1.5 * interval_s
            changes[time_s] += points[time_s]
            changes[next_s if on_time else time_s + interval_s] -= points[time_s]
    levels, level = {}, 0.0
    for time_s in sorted(changes):
        levels[time_s] = level = max(round(level + changes[time_s], 9), 0.0)
    return {sample.time_s: levels[sample.time_s] for sample in samples}


def _counted(times_s: list[float]) -> dict[float, float]:
    counts = Counter(time_s // BIN_S * BIN_S for time_s in times_s)
    # The line between two bins must not run above the empty ones between them.
    first_s, last_s = min(counts), max(counts)
    beside = {time_s + step for time_s in counts for step in (-BIN_S, 0, BIN_S)}
    return {time_s: float(counts[time_s]) for time_s in beside if first_s <= time_s <= last_s}
