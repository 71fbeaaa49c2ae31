"""Checking calls and replies against the discovery document that Google's client carries."""

import json
import re
from functools import cache

from googleapiclient.discovery_cache import get_static_doc

_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list}


class Violation(Exception):
    pass


@cache
def document():
    return json.loads(get_static_doc("compute", "v1"))


@cache
def _routes():
    return [
        (re.compile(re.sub(r"\{\+?(\w+)\}", r"(?P<\1>[^/]+)", method["path"])), method)
        for collection in document()["resources"].values()
        for method in collection["methods"].values()
    ]


def checked_call(verb, path, query, body):
    """The method that a request calls, and its parameters."""
    for route, method in _routes():
        if method["httpMethod"] == verb and (found := route.fullmatch(path)):
            break
    else:
        raise Violation(f"there is no method {verb} {path}")
    known, given = document()["parameters"] | method["parameters"], query | found.groupdict()
    for name, value in given.items():
        if name not in known:
            raise Violation(f"{method['id']} has no parameter {name}")
        _check_text(value, known[name], f"{method['id']}: {name}")
    if ("request" in method) != (body is not None):
        raise Violation(f"{method['id']} has a body where it takes none, or the reverse")
    if body is not None:
        check(body, method["request"], method["id"], is_request=True)
    return method, given


def check(value, schema, place, is_request=False):
    schema = document()["schemas"][schema["$ref"]] if "$ref" in schema else schema
    kind = schema["type"]
    if not isinstance(value, _TYPES.get(kind, dict)) or isinstance(value, bool) > (
        kind == "boolean"
    ):
        raise Violation(f"{place} is not of the type {kind}")
    if kind == "string":
        _check_text(value, schema, place)
    for index, item in enumerate(value if kind == "array" else ()):
        check(item, schema["items"], f"{place}[{index}]", is_request)
    for name, item in value.items() if kind == "object" else ():
        field = schema.get("properties", {}).get(name) or schema.get("additionalProperties")
        if not field:
            raise Violation(f"{place} has no field {name}")
        if is_request and field.get("readOnly"):
            raise Violation(f"{place}.{name} is for output only")
        check(item, field, f"{place}.{name}", is_request)


def _check_text(text, schema, place):
    digits = r"-?\d+" if schema.get("format", "").endswith(("int32", "int64")) else "(?s).*"
    if text not in schema.get("enum", [text]) or not re.fullmatch(
        schema.get("pattern", digits), text
    ):
        raise Violation(f"{place} cannot be {text!r}")
