"""The functions that Kubernetes adds to CEL for quantities, patterns and lists."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from cel_expr_python import cel

_SCALES = {
    **{suffix: Decimal(1000) ** (i - 3) for i, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"])},
    **{f"{letter}i": Decimal(1024) ** i for i, letter in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(rf"([+-]?(?:\d+\.?\d*|\.\d+))(?:([eE][+-]?\d{{1,2}})|({'|'.join(_SCALES)}))")

BOOL, DYN, INT, LIST, STRING = (
    getattr(cel.Type, n) for n in ("BOOL", "DYN", "INT", "LIST", "STRING")
)
QUANTITY = cel.Type.DOUBLE
"""The binding has no types of one's own. A double holds every amount below 8Pi exactly."""


def function(
    name: str, result: Any, run: Callable[..., Any], *forms: Sequence[Any], method: bool = True
) -> Any:
    overloads = [
        cel.Overload(f"{name}_{i}", result, list(form), is_member=method, impl=run)
        for i, form in enumerate(forms)
    ]
    return cel.FunctionDecl(name, overloads)


def _quantity(text: str) -> float:
    if not (parts := _QUANTITY.fullmatch(text)):
        raise ValueError(f"{text!r} is not a quantity")
    return float(Decimal(parts[1] + (parts[2] or "")) * _SCALES[parts[3] or ""])


def _as_integer(amount: float) -> int:
    if not amount.is_integer():
        raise ValueError(f"{amount} is not a whole number")
    return int(amount)


def _find_all(text: str, pattern: str, limit: int = -1) -> list[str]:
    found = [match[0] for match in re.finditer(pattern, text, re.ASCII)]
    return found if limit < 0 else found[:limit]


def kubernetes_functions() -> list[Any]:
    one, two, mixed = [QUANTITY], [QUANTITY, QUANTITY], [QUANTITY, INT]
    return [
        function("quantity", QUANTITY, _quantity, [STRING], method=False),
        function(
            "isQuantity", BOOL, lambda t: bool(_QUANTITY.fullmatch(t)), [STRING], method=False
        ),
        function("isLessThan", BOOL, lambda a, b: a < b, two),
        function("isGreaterThan", BOOL, lambda a, b: a > b, two),
        function("compareTo", INT, lambda a, b: (a > b) - (a < b), two),
        function("add", QUANTITY, lambda a, b: round(a + b, 9), two, mixed),
        function("sub", QUANTITY, lambda a, b: round(a - b, 9), two, mixed),
        function("sign", INT, lambda a: (a > 0) - (a < 0), one),
        function("isInteger", BOOL, lambda a: a.is_integer(), one),
        function("asInteger", INT, _as_integer, one),
        function("asApproximateFloat", QUANTITY, lambda a: a, one),
        function("find", STRING, lambda t, p: "".join(_find_all(t, p, 1)), [STRING, STRING]),
        function("findAll", cel.Type.List(STRING), _find_all, [STRING] * 2, [STRING, STRING, INT]),
        function("sum", DYN, sum, [LIST]),
        function("min", DYN, min, [LIST]),
        function("max", DYN, max, [LIST]),
        function("isSorted", BOOL, lambda items: items == sorted(items), [LIST]),
    ]
