"""Tables as spreadsheets, Grafana and people save them, into named columns."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path

from tidelane.formats import cells, json_tables
from tidelane.formats.text import place_of, read_text
from tidelane.model.errors import Problem, Refused

HEADER_WITHIN_ROWS = 50
MAX_COLUMNS = 1000

_TOP_CHARACTERS = 65536
_SEPARATORS = ("|#", "\t", ";", "|", ",", " ")
_STAND_IN = "\x1f"
_SUMS = re.compile(r"(?:grand )?(?:total|sum|average)s?:?", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|units?|s|sec(?:ond)?s?|count|[a-z]*/s|-|", re.IGNORECASE)
_SPREADSHEET_DAYS = (36526, 60000)
"""The years 2000 to 2064."""
_DAYS_BEFORE_1970 = 25569

Row = tuple[int, list[str]]
"""A line number, and the cells of the row that starts there."""


def plain_name(name: str) -> str:
    """`Num GPUs` and `num_gpus` are one name."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


@dataclass(frozen=True)
class Column:
    name: str
    """As `plain_name` gives it. Empty where the table has no header."""
    cells: Sequence[str]
    source: str
    lines: Sequence[int]
    separator: str

    def refuse(self, row: int, message: str) -> Refused:
        return Refused(Problem(message, self.name, place=f"{self.source}:{self.lines[row]}"))

    @property
    def holds_dates(self) -> bool:
        return cells.is_date(self._first)

    @property
    def holds_numbers(self) -> bool:
        return cells.is_number(self._first) and not self.holds_dates

    def numbers(self) -> list[float]:
        return self._filled(self.optional_numbers())

    def optional_numbers(self) -> list[float | None]:
        return self._parsed(lambda: cells.parse_numbers(self.cells, self.separator))

    def times_s(self) -> list[float]:
        return self._filled(self.optional_times_s())

    def optional_times_s(self) -> list[float | None]:
        """Dates and Unix times, in any unit, as seconds since 1970. Small numbers are seconds."""
        if self.holds_dates:
            return self._parsed(lambda: cells.parse_dates(self.cells))
        numbers = self.optional_numbers()
        known = [number for number in numbers if number is not None]
        scale, offset = self._clock(known) if known else (1, 0)
        return [None if number is None else (number - offset) * scale for number in numbers]

    def _clock(self, numbers: list[float]) -> tuple[float, float]:
        """The seconds in one unit, and the number that stands for 1970."""
        words, smallest, largest = set(self.name.split("_")), min(numbers), max(numbers)
        if words & {"s", "sec", "secs", "seconds"}:
            return 1, 0
        if words & {"ms", "millis", "milliseconds"}:
            return 1e-3, 0
        if _SPREADSHEET_DAYS[0] <= smallest and largest <= _SPREADSHEET_DAYS[1]:
            if words & {"date", "datetime", "day", "days"}:
                return 86400, _DAYS_BEFORE_1970
            if any(number % 1 for number in numbers):
                message = "these may be seconds or a spreadsheet's days. Format them as dates, or"
                raise self.refuse(0, f'{message} end the column\'s name in "_s" or "_days".')
        return next((unit for unit in (1e-9, 1e-6, 1e-3) if smallest * unit >= 1e8), 1), 0

    @property
    def _first(self) -> str:
        return next((cell for cell in self.cells if not cells.is_blank(cell)), "")

    def _parsed(self, parse: Callable[[], list[float | None]]) -> list[float | None]:
        try:
            return parse()
        except cells.BadCell as bad:
            raise self.refuse(bad.row, str(bad)) from None

    def _filled(self, values: list[float | None]) -> list[float]:
        if None in values:
            raise self.refuse(values.index(None), "it has no value. Fill it in or remove the row.")
        return [value for value in values if value is not None]


@dataclass(frozen=True)
class Table:
    source: str
    columns: Sequence[Column]
    lines: Sequence[int]
    """The line on which each row starts."""

    def find(self, *names: str) -> Column | None:
        """The column that has the first of these names."""
        wanted = map(plain_name, names)
        return next((c for name in wanted for c in self.columns if c.name == name), None)

    def need(self, *names: str) -> Column:
        if column := self.find(*names):
            return column
        found = ", ".join(column.name for column in self.columns[:20] if column.name)
        message = f"it has no column {' or '.join(names)}; its header has {found or 'no names'}."
        raise Refused(Problem(f"{message} Add or rename one.", place=self.source))

    def place(self, row: int) -> str:
        return f"{self.source}:{self.lines[row]}"


def read_table(path: Path, limit_bytes: int, known: Collection[str] = ()) -> Table:
    return parse_table(read_text(path, limit_bytes), place_of(path), known)


def parse_table(text: str, source: str, known: Collection[str] = ()) -> Table:
    """The header is the row with most of the `known` names, or else the one above the numbers."""
    if json_tables.is_json(text):
        return _from_json(text, source)
    names = set(map(plain_name, known))
    text = re.sub(r"(?i)\A\"?sep=.\"?$", "", text, flags=re.MULTILINE)
    separator = max(_SEPARATORS, key=lambda each: _fit(text, each, names))
    try:
        _narrow_rows(text[:_TOP_CHARACTERS], separator, source)  # One row may fill the file.
        rows = _narrow_rows(text, separator, source)
    except csv.Error as error:
        message = f"it cannot be read as a table: {error}. Look for a quote that is never closed."
        raise Refused(Problem(message, place=source)) from None
    header, rows = _split(rows, names)
    if not rows:
        raise Refused(Problem("it has no rows of data. Export it again.", place=source))
    width = len(header or rows[0][1])
    for line, row in rows:
        if len(row) > width and any(row[width:]):
            message = (
                f'this row has {len(row)} cells, not {width}. Quote any that hold "{separator}".'
            )
            raise Refused(Problem(message, place=f"{source}:{line}"))
    lines = [line for line, _ in rows]
    columns = [
        Column(name, [row[i] if i < len(row) else "" for _, row in rows], source, lines, separator)
        for i, name in enumerate([plain_name(name) for name in header] or [""] * width)
    ]
    return Table(source, [column for column in columns if column.name or any(column.cells)], lines)


def _from_json(text: str, source: str) -> Table:
    lines, named = list[int](), dict[str, list[str]]()
    for line, record in json_tables.records_in(text, source):
        named |= {name: [""] * len(lines) for name in record if name not in named}
        # Keys that few rows have would otherwise make a table far larger than its file.
        if len(named) > MAX_COLUMNS or len(named) * len(lines) > len(text):
            message = "its rows have too many different keys. Keep only those that are needed."
            raise Refused(Problem(message, place=f"{source}:{line}"))
        lines.append(line)
        for name, column in named.items():
            column.append(record.get(name, ""))
    if not named:
        raise Refused(Problem("it has no rows of data. Export it again.", place=source))
    columns = [Column(plain_name(name), each, source, lines, ",") for name, each in named.items()]
    return Table(source, columns, lines)


def _rows(text: str, separator: str) -> Iterator[Row]:
    if len(separator) > 1:
        text, separator = text.replace(separator, _STAND_IN), _STAND_IN
    reader = csv.reader(StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    for raw in reader:
        row = [cell.strip() for cell in raw]
        if any(row) and not row[0].startswith(("# ", "---")):
            yield line, row
        line = reader.line_num + 1


def _narrow_rows(text: str, separator: str, source: str) -> list[Row]:
    rows = []
    for row in _rows(text, separator):
        if len(row[1]) > MAX_COLUMNS:
            message = f"it is above the limit of {MAX_COLUMNS} columns. Remove some."
            raise Refused(Problem(message, place=f"{source}:{row[0]}"))
        rows.append(row)
    return rows


def _fit(text: str, separator: str, names: set[str]) -> tuple[bool, bool, bool]:
    """How well a separator explains the top of a file. A tie goes to the rarer one in text."""
    top = islice(_rows(text[:_TOP_CHARACTERS], separator), 2 * HEADER_WITHIN_ROWS)
    try:
        rows = [row for _, row in top]
    except csv.Error:
        return False, False, False
    lower = rows[len(rows) // 2 :]
    splits = 2 * sum(len(row) > 1 for row in lower) > len(lower)
    if separator == " ":  # It also splits titles and dates, so only bare numbers count.
        splits = splits and all(cells.is_number(cell) for row in lower for cell in row if cell)
    named = max((_named(row, names) for row in rows), default=0)
    return splits and named > 1, splits, separator == "," and not splits


def _named(row: list[str], names: set[str]) -> int:
    return len(names.intersection(map(plain_name, row[:MAX_COLUMNS])))


def _is_data(row: list[str]) -> bool:
    return any(cells.is_number(cell) or cells.is_date(cell) for cell in row[:MAX_COLUMNS])


def _split(rows: list[Row], names: set[str]) -> tuple[list[str], list[Row]]:
    """The header, and the data without the titles above it and the sums below it."""
    top = [row for _, row in rows[:HEADER_WITHIN_ROWS]]
    at = _header_at(top, names)
    if at is None:
        header, data = [], rows[next((i for i, r in enumerate(top) if _is_data(r)), len(top)) :]
    else:
        header, data = top[at], [row for row in rows[at + 1 :] if row[1] != top[at]]
    if data and _is_units(data[0][1]):
        data = data[1:]
    while data and _SUMS.fullmatch(next(cell for cell in data[-1][1] if cell)):
        data.pop()
    return header, data


def _header_at(top: list[list[str]], names: set[str]) -> int | None:
    first_data = next((i for i, row in enumerate(top) if _is_all_data(row)), len(top))
    words = [i for i, row in enumerate(top[:first_data]) if not _is_data(row)]
    named = {i: count for i in range(first_data) if (count := _named(top[i], names))}
    if named:
        return max(named, key=lambda i: (named[i], i))
    if first_data == len(top):
        first_data = next((i + 1 for i in words if i + 1 not in words), 0)
    width = len(top[min(first_data, len(top) - 1)]) if top else 0
    above = [i for i in words if i < first_data and len(top[i]) >= width and not _is_units(top[i])]
    return above[-1] if above else None


def _is_all_data(row: list[str]) -> bool:
    return all(_is_data([cell]) for cell in row[:MAX_COLUMNS] if cell)


def _is_units(row: list[str]) -> bool:
    return all(_UNIT.fullmatch(cell) for cell in row)
