"""Search queries such as `model:H100 state:idle -site:lab memory>40GiB`."""

import fnmatch
import operator
import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from tidelane.model.errors import Refused
from tidelane.model.units import parse_size

MAX_QUERY = 2000

_TERM = re.compile(r"(?s)([-!]?)(?:([^:=<>]+)(:|=|<=|>=|<|>))?(.*)")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

Value = str | int | float


@dataclass(frozen=True)
class QueryTerm:
    field: str
    """Empty for a bare word, which is looked for within names."""
    text: str
    negated: bool
    accepts: Callable[[Value], bool]
    compares: bool = False

    def holds(self, values: Iterable[Value]) -> bool:
        return any(map(self.accepts, values)) != self.negated


def parse_query(query: str) -> list[QueryTerm]:
    """Every term must hold. Within one, `|` or `,` separates choices, and `*` is any text."""
    if len(query) > MAX_QUERY:
        raise Refused(f"the query is above the limit of {MAX_QUERY} characters.")
    try:
        return [_term(word) for word in shlex.split(query)]
    except ValueError as error:
        raise Refused(f"cannot read the query: {str(error).rstrip('.')}.") from None


def _term(word: str) -> QueryTerm:
    parts = _TERM.fullmatch(word)
    assert parts
    negated, field, sign, text = bool(parts[1]), parts[2] or "", parts[3], parts[4]
    if sign == ":" and (order := re.match("[<>]=?", text)):
        sign, text = order[0], text[order.end() :]
    if not text:
        raise ValueError(f"{word!r} has no value. Write it like state:idle, or site:* for any")
    if sign in _ORDERS:
        if not re.match(r"-?\.?\d", text):
            raise ValueError(f"{word!r} needs a number or a size, like gpus>8 or memory>40GiB")
        bound, compare = _number(text), _ORDERS[sign]
        return QueryTerm(
            field, text, negated, lambda v: _is_number(v) and compare(float(v), bound), True
        )
    choices = re.split("[|,]", text) if field else [f"*{text}*"]
    pattern = re.compile("|".join(fnmatch.translate(c.replace("[", "[[]")) for c in choices), re.I)
    numbers = set()
    for choice in choices:
        with suppress(ValueError):
            numbers.add(_number(choice))

    @cache
    def accepts(value: Value) -> bool:
        return (
            bool(pattern.match(value))
            if isinstance(value, str)
            else text == "*" or value in numbers
        )

    return QueryTerm(field, text, negated, accepts)


def _is_number(value: Value) -> bool:
    return not isinstance(value, str) or bool(re.fullmatch(r"-?\d+(\.\d+)?", value))


def _number(text: str) -> float:
    """A size counts in MiB."""
    return float(text) if _is_number(text) else parse_size(text)
