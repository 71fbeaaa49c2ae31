"""JSON Lines, arrays of objects and Prometheus's answers, as rows of named cells."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tidelane.model.errors import Problem, Refused

Record = tuple[int, dict[str, str]]
"""The line on which a row's JSON value starts, and the row's cells by name."""

_SPACE = re.compile(r"\s*")


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(?:\[\s*)?\{\s*"', text))


def records_in(text: str, source: str) -> Iterator[Record]:
    for line, value in _values(text, source):
        place = f"{source}:{line}"
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                message = 'this is no row. Write each like {"time": 60, "requests": 5}.'
                raise Refused(Problem(message, place=place))
            if isinstance(data := item.get("data"), dict) and "resultType" in data:
                yield from ((line, sample) for sample in _samples(data, place))
            else:
                yield line, {k: str(v) for k, v in _flat(item) if not isinstance(v, dict | list)}


def _values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "a value is too large").lower()
            message = f"it cannot be read as JSON: {cause}. Export it again."
            place = f"{source}:{getattr(error, 'lineno', line)}"
            raise Refused(Problem(message, place=place)) from None
        yield line, value


def _flat(item: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in item.items():
        if isinstance(value, dict):
            yield from ((f"{name}_{inner}", each) for inner, each in value.items())
        else:
            yield name, value


def _samples(data: dict[str, Any], place: str) -> Iterator[dict[str, str]]:
    try:
        for series in data["result"]:
            if (name := series["metric"].get("__name__", "")).endswith(("_total", "_count")):
                message = f"{name} is a counter, which only grows. Query rate({name}[5m])."
                raise Refused(Problem(message, place=place))
            labels = str(sorted(series["metric"].items()))
            for time_s, value in series["values"]:
                yield {"time_s": str(time_s), "value": str(value), "series": labels}
    except (AttributeError, KeyError, TypeError, ValueError):
        message = "it has no series over time. Save an answer of /api/v1/query_range."
        raise Refused(Problem(message, place=place)) from None
