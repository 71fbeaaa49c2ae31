"""Numbers and dates as spreadsheets write them.

`1,234` and `01/02/2024` each have two readings, so a whole column is read at once: one cell with a
single reading settles the others. Where none does, the column is refused and not guessed at.
"""

import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime
from math import isfinite

_BLANK = frozenset({"", "-", "na", "n/a", "nan", "none", "null", "unknown", "undefined"})
_SCALES = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6, "Bil": 1e9}
_NUMBER = re.compile(r"([-+]?[\d.,]+(?:[eE][-+]?\d+)?)(Mil|Bil|[kKM]|)(?:[a-z]*/[a-z]+|[a-z]+ps)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN = {
    ".": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?(?:[eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?(?:[eE][-+]?\d+)?"),
}
_DAY_AND_MONTH = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d{2,4}\b")
_DATE = re.compile(
    r"\d{1,4}([./-])\d\d?\1\d{1,4}(?![.\d])|.{0,16}?\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"[a-z]{0,6}\b.{0,5}\d\d",
    re.IGNORECASE,
)
_ZONES = {"UTC": 0, "GMT": 0, "Z": 0}
MAX_CELL = 64


class BadCell(ValueError):
    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def is_blank(cell: str) -> bool:
    return cell.lower() in _BLANK


def is_date(cell: str) -> bool:
    return len(cell) <= MAX_CELL and bool(_DATE.match(cell))


def is_number(cell: str) -> bool:
    return len(cell) <= MAX_CELL and bool(_NUMBER.fullmatch(_bare(cell)))


def parse_numbers(cells: Sequence[str], separator: str) -> list[float | None]:
    """Grafana's `1.2 K` and `35 req/s` count as numbers. A blank cell is None."""
    if separator != ";" or not any("." in cell for cell in cells):
        try:
            plain = [float(cell) for cell in cells]
            if all(map(isfinite, plain)):
                return list(plain)
        except ValueError:
            pass
    parts = [None if is_blank(cell) else _parts(row, cell) for row, cell in enumerate(cells)]
    mark = _decimal_mark([part[0] if part else "" for part in parts], separator)
    return [part and _number(row, *part, mark) for row, part in enumerate(parts)]


def parse_dates(cells: Sequence[str]) -> list[float | None]:
    """Seconds since 1970. A time without a zone is UTC, so that every machine reads it alike."""
    day_first = _day_comes_first(cells)
    return [None if is_blank(c) else _seconds(row, c, day_first) for row, c in enumerate(cells)]


def _bare(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    return re.sub("[ '\N{RIGHT SINGLE QUOTATION MARK}]", "", text)


def _parts(row: int, cell: str) -> tuple[str, float]:
    if len(cell) > MAX_CELL or not (match := _NUMBER.fullmatch(_bare(cell))):
        raise BadCell(row, f'"{cell[:MAX_CELL]}" is not a number. Write one such as 12.5.')
    return match[1], _SCALES[match[2]]


def _decimal_mark(numbers: Sequence[str], separator: str) -> str:
    for number in numbers:
        if len(marks := [m for m, form in _WRITTEN.items() if form.fullmatch(number)]) == 1:
            return marks[0]
    for row, number in enumerate(numbers):
        if _EITHER.fullmatch(number) and separator != "," and ("," in number or separator == ";"):
            whole, fraction = re.sub("[.,]", "", number), number.replace(",", ".")
            message = f'"{number}" may be {whole} or {fraction}. Write {whole} or {fraction}0.'
            raise BadCell(row, message)
    return "."


def _number(row: int, text: str, scale: float, mark: str) -> float:
    if not _WRITTEN[mark].fullmatch(text):
        message = f'"{text}" does not use "{mark}" for decimals as its column does. Use one style.'
        raise BadCell(row, message)
    try:
        number = float(text.replace("," if mark == "." else ".", "").replace(",", ".")) * scale
        if isfinite(number):
            return number
    except ValueError:
        pass
    raise BadCell(row, f'"{text}" is not a number. Write one such as 12.5.')


def _day_comes_first(cells: Sequence[str]) -> bool:
    dates = [(row, m) for row, cell in enumerate(cells) if (m := _DAY_AND_MONTH.match(cell))]
    day_first = next((row for row, m in dates if int(m[1]) > 12 or m[2] == "."), None)
    month_first = next((row for row, m in dates if int(m[3]) > 12), None)
    if day_first is not None and month_first is not None:
        message = (
            f'"{cells[month_first]}" and "{cells[day_first]}" put the day in different places.'
        )
        raise BadCell(month_first, f"{message} Write dates like 2024-01-31.")
    if day_first is None and month_first is None:
        for row, match in dates:
            if int(match[1]) != int(match[3]):
                message = f'"{match[0]}" may have the day or the month first.'
                raise BadCell(row, f"{message} Write dates like 2024-01-31.")
    return day_first is not None


def _seconds(row: int, cell: str, day_first: bool) -> float:
    try:
        moment = _moment(cell, day_first)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, ArithmeticError, KeyError):
        message = f'"{cell[:MAX_CELL]}" is not a date. Write one like 2024-01-31 14:30:00+01:00.'
        raise BadCell(row, message) from None


def _moment(cell: str, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        if not is_date(cell):
            raise
    from dateutil.parser import parse

    return parse(
        # JavaScript's "GMT+0100" is east of Greenwich; dateutil would read it as POSIX's west.
        re.sub(r"(?:GMT|UTC)(?=[-+]\d)", " ", unicodedata.normalize("NFKC", cell)),
        default=datetime(1970, 1, 1),
        dayfirst=day_first and bool(_DAY_AND_MONTH.match(cell)),
        tzinfos=lambda name, offset: _ZONES[name] if name and offset is None else offset,
    )
