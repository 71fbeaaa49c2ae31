"""Walking a Kubernetes manifest, and the parts that its kinds of policy have in common.

Every way of choosing pods becomes a CEL condition, so the CEL worker knows only one.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from tidelane.model.errors import Problem, Refused
from tidelane.policy.rules import Expression, RuleCheck
from tidelane.policy.subjects import NAMESPACE_LABEL

_KINDS: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}


class Part:
    """Remembers what was read, so that whatever was not can be named."""

    def __init__(self, data: Any, path: str = "", warnings: list[str] | None = None) -> None:
        self.data, self.path = data, path
        self.warnings = [] if warnings is None else warnings
        self._read: dict[str, Part] = {}

    def __bool__(self) -> bool:
        return bool(self.data)

    def __getitem__(self, key: str) -> "Part":
        return self._child(key, self._as(dict).get(key))

    def __iter__(self) -> Iterator["Part"]:
        return (self._child(str(i), item) for i, item in enumerate(self._as(list)))

    def text(self, default: str | None = None) -> str:
        if self.data is None and default is None:
            raise self.refusal("it is missing. Add it.")
        if isinstance(self.data, bool | int | float):
            return json.dumps(self.data)
        return str(self._as(str) or default or "")

    def choice(self, choices: Iterable[str], default: str | None = None) -> str:
        if (text := self.text(default)) not in choices:
            raise self.refusal(f"{text!r} is not a choice. Write {' or '.join(choices)}.")
        return text

    def texts(self) -> list[str]:
        return [item.text("") for item in self]

    def pairs(self) -> dict[str, str]:
        return {key: self[key].text("") for key in self._as(dict)}

    def expression(self) -> Expression:
        return Expression(self.text(), self.path)

    def refusal(self, message: str) -> Refused:
        return Refused(Problem(message, self.path))

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.path}: {message}")

    def pass_over(self, *keys: str) -> None:
        """Take these keys, or else all of it, as dealt with."""
        for part in [self[key] for key in keys] or [self]:
            part.data, part._read = None, {}

    def unread(self) -> Iterator[str]:
        for key, value in self.data.items() if isinstance(self.data, dict) else ():
            if key not in self._read and value not in (None, [], {}):
                yield f"{self.path}.{key}".lstrip(".")
        for part in self._read.values():
            yield from part.unread()

    def _child(self, key: str, data: Any) -> "Part":
        path = f"{self.path}.{key}".lstrip(".")
        return self._read.setdefault(key, Part(data, path, self.warnings))

    def _as(self, kind: type) -> Any:
        if not (self.data is None or isinstance(self.data, kind)):
            raise self.refusal(f"expected {_KINDS[kind]}.")
        return self.data or kind()


def quoted(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)


def all_of(conditions: Iterable[str]) -> str:
    return " && ".join(f"({c})" for c in conditions if c != "true") or "true"


def any_of(conditions: Iterable[str]) -> str:
    choices = [c for c in conditions if c != "false"]
    return "true" if "true" in choices else " || ".join(f"({c})" for c in choices) or "false"


def none_of(condition: str) -> str:
    return {"true": "false", "false": "true"}.get(condition, f"!({condition})")


def selected(selector: Part, holder: str) -> str:
    """A label selector, for `object` or `namespaceObject`."""
    labels = f"{holder}.metadata.?labels.orValue({{}})"
    terms = [(key, "In", [value]) for key, value in selector["matchLabels"].pairs().items()]
    for term in selector["matchExpressions"]:
        operator = term["operator"].choice(("In", "NotIn", "Exists", "DoesNotExist"))
        terms.append((term["key"].text(), operator, term["values"].texts()))
    conditions = []
    for key, operator, values in terms:
        if holder == "namespaceObject" and key != NAMESPACE_LABEL:
            selector.warn(f"no queue has the label {key}; the only one is {NAMESPACE_LABEL}.")
        condition = f"{quoted(key)} in {labels}"
        if operator.endswith("In"):
            condition += f" && {labels}[{quoted(key)}] in {quoted(values)}"
        conditions.append(none_of(condition) if "Not" in operator else condition)
    return all_of(conditions)


def checks_of(validations: Part, message: str = "") -> tuple[RuleCheck, ...]:
    for validation in validations:
        validation.pass_over("reason")  # It chooses an HTTP status.
    return tuple(
        RuleCheck(
            validation["expression"].expression(),
            validation["message"].text(message),
            validation["messageExpression"].expression()
            if validation["messageExpression"]
            else None,
        )
        for validation in validations
    )


def variables_of(variables: Part) -> tuple[tuple[str, Expression], ...]:
    return tuple((each["name"].text(), each["expression"].expression()) for each in variables)


def conditions_of(scope: str, conditions: Part) -> tuple[Expression, ...]:
    for condition in conditions:
        condition.pass_over("name")
    own = tuple(condition["expression"].expression() for condition in conditions)
    return own if scope == "true" else (Expression(scope, "spec"), *own)
