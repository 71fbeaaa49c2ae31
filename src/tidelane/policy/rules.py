"""The one form that every kind of policy is read into."""

from typing import Any, Literal

from msgspec import Struct

REPORT = "report"
"""As a rule's `on_error`, it makes the bare cause a finding, for the rule's author."""


class Expression(Struct, frozen=True):
    text: str
    field: str = ""
    """Where it stands in its spec."""


class RuleCheck(Struct, frozen=True):
    condition: Expression
    message: str = ""
    message_expression: Expression | None = None


class Rule(Struct, frozen=True, omit_defaults=True):
    policy: str
    subject: Literal["workload", "pod"]
    when: tuple[Expression, ...] = ()
    checks: tuple[RuleCheck, ...] = ()
    variables: tuple[tuple[str, Expression], ...] = ()
    action: str = "refuse"
    on_error: str = "refuse"
    """The action if it cannot be evaluated; empty for none."""
    defaults: dict[str, Any] = {}


class ParsedPolicy(Struct):
    """What one policy spec comes to."""

    rules: list[Rule] = []
    warnings: list[str] = []
    """Whatever in it is not honoured."""
    needs_binding: bool = False
    binds: str = ""
    """For a binding, the name of its policy. Its rule gives only conditions and actions."""


class Finding(Struct, frozen=True):
    policy: str
    action: str
    message: str
