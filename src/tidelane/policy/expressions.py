"""Compiling and evaluating CEL. Only the CEL worker's process imports this."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel

from tidelane.model.units import SECOND, parse_duration, parse_size
from tidelane.policy.kubernetes_functions import DYN, INT, STRING, function, kubernetes_functions
from tidelane.policy.rules import Expression, Rule

_EXTENSIONS = "bindings encoders lists math optional sets strings two-var-comprehensions"
_NAMES = {
    "workload": ("workload",),
    "pod": ("object", "oldObject", "request", "params", "namespaceObject"),
}
_TEXT_OR_COMMENT = re.compile(
    r"""(?s)\b[rR]('{3}|"{3}|'|").*?\1|('{3}|"{3}|'|")(?:\\.|[^\\])*?\2|//[^\n]*"""
)
_VARIABLE = re.compile(r"(?<![\w.])variables\.(\w+)")
_FAULT = re.compile(r"<input>:(\d+):(\d+): (.*)")
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$| \(in container ''\)")
_UNSUPPORTED = {
    "look-ups of images in registries": "image images imagedata parseImageReference isImage",
    "look-ups of other objects": "resource globalContext",
    "HTTP calls": "http",
    "questions to the authorizer": "authorizer",
    "functions for URLs": "url isURL",
    "functions for addresses": "ip isIP cidr isCIDR",
    "functions for formats": "format",
    "functions for versions": "semver isSemver",
    "Kyverno's own functions": "parseServiceAccount user hash json yaml x509 random time transform",
}
"""What Kubernetes and Kyverno offer and Tidelane does not, with the names that each declares."""

Variables = Sequence[tuple[str, Expression]]


class Erred(Exception):
    """An expression cannot be compiled or evaluated."""


@cache
def environment(subject: str) -> Any:
    config = "extensions:\n" + "".join(f"- name: {name}\n" for name in _EXTENSIONS.split())
    units = [
        function("seconds", INT, lambda t: parse_duration(t) // SECOND, [STRING], method=False),
        function("mib", INT, parse_size, [STRING], method=False),
    ]
    return cel.NewEnv(
        config=cel.NewEnvConfigFromYaml(config),
        variables=dict.fromkeys(_NAMES[subject], DYN),
        functions=kubernetes_functions() + (units if subject == "workload" else []),
    )


def code_of(text: str) -> str:
    """The text with its strings and comments blanked, and everything else in its place."""
    return _TEXT_OR_COMMENT.sub(lambda match: re.sub(r".", " ", match[0]), text)


def position(text: str, offset: int) -> str:
    before = text[:offset].split("\n")
    return _place(len(before), len(before[-1]) + 1, text)


def compiled(rule: Rule, expression: Expression) -> Any:
    return _compiled(rule.subject, rule.variables, expression.text)


def evaluate(program: Any, activation: Any, wanted: type) -> Any:
    try:
        result = program.eval(activation)
    except RuntimeError as error:
        if "budget" in str(error):
            raise Erred("it was cut off at the limit of 10000 steps of its loops") from None
        raise Erred(_STATUS.sub("", str(error))) from None
    value = result.value()
    # An error comes back as a value too: a string, which Python would take for true.
    if result.type() == cel.Type.ERROR:
        raise Erred(_STATUS.sub("", value))
    if type(value) is not wanted:
        raise Erred(f"it gives a value of type {result.type().name().lower()}")
    return value


@lru_cache(maxsize=4096)
def _compiled(subject: str, variables: Variables, text: str) -> Any:
    """Variables become `cel.bind`, which like Kubernetes works them out only if they are used."""
    body, needed = _renamed(text)
    opening, closing = "", ""
    for name, definition in reversed(variables):
        if name in needed:
            inner, also_needed = _renamed(definition.text)
            needed |= also_needed
            opening, closing = f"cel.bind(variables_{name}, {inner}\n,\n{opening}", f"{closing}\n)"
    try:
        return environment(subject).compile(opening + body + closing)
    except RuntimeError as error:
        if not (fault := _FAULT.search(str(error))):
            raise Erred(_STATUS.sub("", str(error))) from None
        cause = _STATUS.sub("", fault[3]).replace("variables_", "variables.")
        if subject == "pod":
            cause = _unsupported(str(error)) or cause
        line, column = int(fault[1]) - opening.count("\n"), int(fault[2])
        if line > len(lines := text.split("\n")):
            line, column = len(lines), len(lines[-1]) + 1
        raise Erred(f"{_place(line, column, text)}: {cause}") from None


def _unsupported(faults: str) -> str | None:
    for name in re.findall(r"undeclared reference to '(\w+)", faults):
        for feature, names in _UNSUPPORTED.items():
            if name in names.split():
                return (
                    f'{feature} ("{name}") are not supported. '
                    "Remove that check, or leave this policy to the cluster"
                )
    return None


def _renamed(text: str) -> tuple[str, set[str]]:
    letters, names = list(text), set()
    for use in _VARIABLE.finditer(code_of(text)):
        letters[use.start(1) - 1] = "_"
        names.add(use[1])
    return "".join(letters), names


def _place(line: int, column: int, text: str) -> str:
    return f"line {line}, column {column}" if "\n" in text.strip() else f"column {column}"
