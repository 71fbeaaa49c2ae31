"""Writing CSV in which text stays text, in a spreadsheet and on a terminal."""

import csv
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from io import StringIO

_FORMULA = re.compile(r"(^|;)(?=\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
"""Where the list separator is a semicolon, a spreadsheet starts a new cell at each."""
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def to_csv(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, head))
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float | Decimal):
        return f"{Decimal(str(value)):f}"
    if not isinstance(value, str):
        return value
    shown = _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", value)
    return _FORMULA.sub(r"\1'", shown)
