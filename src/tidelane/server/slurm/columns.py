"""The two format languages that `squeue` and `sinfo` share: `--format` and `--Format`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tidelane.model.errors import Refused

Row = TypeVar("Row")

MAX_COLUMNS = 100
_SHORT = re.compile(r"(\.?)(\d{0,3})([A-Za-z])(.*)", re.DOTALL)
_LONG = re.compile(r"([^:]*)(?::(\.?)(\d{0,3})(.*))?", re.DOTALL)
_LONG_WIDTH = 20
_MAX_SORT_KEYS = 10


class Field(NamedTuple, Generic[Row]):
    letter: str
    """Its name in `--format`, if it has one."""
    name: str
    """Its name in `--Format`."""
    heading: str
    value: Callable[[Row], object]
    order: Callable[[Row], Any] | None = None
    """What to sort by, where its text would not do."""
    is_id: bool = False
    """Ids are longer than Slurm's, and one that was cut to fit would name another job."""


class Layout(Generic[Row]):
    def __init__(self, fields: Sequence[Field[Row]], short: str, long: str | None) -> None:
        self.fields: list[Field[Row]] = []
        self._line = self._head = ""
        if long is None:
            self._read_short({field.letter: field for field in fields}, short)
        else:
            self._read_long({field.name.lower(): field for field in fields}, long)

    def heading(self) -> str:
        return self._head.format(*(field.heading for field in self.fields))

    def lines(self, row: Row) -> list[str]:
        return [self._line.format(*[field.value(row) for field in self.fields])]

    def _read_short(self, known: dict[str, Field[Row]], text: str) -> None:
        prefix, *parts = text.split("%")
        self._add_text(prefix)
        for part in parts:
            match = _SHORT.fullmatch(part)
            if not match or match[3] not in known or part == "all":
                name = match[3] if match and part != "all" else part[:20]
                letters = " ".join(sorted(filter(None, known)))
                raise Refused(f"--format: %{name} is not supported. Choose from: {letters}.")
            self._add(known[match[3]], bool(match[1]), int(match[2] or 0), match[4])

    def _read_long(self, known: dict[str, Field[Row]], text: str) -> None:
        for match in filter(None, map(_LONG.fullmatch, filter(None, text.split(",")))):
            if not (field := known.get(match[1].lower())):
                names = ", ".join(sorted(field.name for field in known.values()))
                raise Refused(f"--Format: {match[1][:40]} is not supported. Choose from: {names}.")
            width = _LONG_WIDTH if match[3] is None else int(match[3] or 0)
            self._add(field, bool(match[2]), width, match[4] or "")

    def _add(self, field: Field[Row], right: bool, width: int, suffix: str) -> None:
        if len(self.fields) == MAX_COLUMNS:
            raise Refused(f"the format is above the limit of {MAX_COLUMNS} fields. Ask for fewer.")
        padded = f"{'>' if right else '<'}{width}" if width else ""
        cut = f"{padded}.{width}" if width else ""
        self.fields.append(field)
        self._head += f"{{!s:{cut}}}"
        self._line += f"{{!s:{padded if field.is_id else cut}}}"
        self._add_text(suffix)

    def _add_text(self, text: str) -> None:
        text = text.replace("{", "{{").replace("}", "}}")
        self._head, self._line = self._head + text, self._line + text


def sort_rows(rows: list[Row], fields: Sequence[Field[Row]], text: str) -> None:
    """By a list such as `P,-t`. Rows that are equal in it keep their order."""
    known = {field.letter: field for field in fields if field.letter}
    for key in reversed(text.split(",", _MAX_SORT_KEYS)):
        if not (field := known.get(key.lstrip("+-#"))):
            raise Refused(f"--sort: {key[:20]!r} is not supported. Use the letters of --format.")
        rows.sort(key=field.order or field.value, reverse=key.startswith("-"))  # type: ignore[arg-type]
