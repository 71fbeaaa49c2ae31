"""Plain data into specs, with every fault put in words."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.specs.access import GrantSpec, OidcSpec
from tidelane.model.specs.base import Spec
from tidelane.model.specs.governance import PolicySpec, PresetSpec, policy_of_manifest
from tidelane.model.specs.money import BudgetSpec, PriceSpec
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.simulation import SimulationSpec
from tidelane.model.specs.workloads import JobSpec, ServiceSpec

SPEC_TYPES: dict[str, type[Spec]] = {
    "job": JobSpec,
    "service": ServiceSpec,
    "queue": QueueSpec,
    "node": NodeSpec,
    "pool": PoolSpec,
    "policy": PolicySpec,
    "preset": PresetSpec,
    "budget": BudgetSpec,
    "price": PriceSpec,
    "grant": GrantSpec,
    "oidc": OidcSpec,
    "simulation": SimulationSpec,
}

_WORDING = {
    "missing": "it is missing. Add it.",
    "dict_type": 'expected a mapping. Write "key: value" pairs.',
    "model_type": 'expected a mapping. Write "key: value" pairs.',
    "int_type": "expected a whole number, without quotes.",
    "bool_parsing": "expected true or false.",
}


def parse_spec(data: object, document: int | None = None) -> Spec:
    """Raises `Refused` with every problem of the spec."""
    if not isinstance(data, Mapping):
        raise Refused(Problem('a spec is a mapping that starts like "type: job".', "", document))
    data = policy_of_manifest(data)
    kind = data.get("type")
    if not isinstance(kind, str) or kind.lower() not in SPEC_TYPES:
        cause = "it is missing." if kind is None else f"{kind!r} is not a type of spec."
        raise Refused(Problem(f"{cause} {suggestion(str(kind), SPEC_TYPES)}", "type", document))
    spec_type = SPEC_TYPES[kind.lower()]
    given = {key: value for key, value in data.items() if value is not None}
    try:
        return spec_type.model_validate({**given, "type": kind.lower()})
    except ValidationError as error:
        problems = (_problem(detail, spec_type, document) for detail in error.errors())
        raise Refused(*problems) from None


def revised(spec: Spec, **fields: Any) -> Spec:
    """A copy with some fields given anew, as they would be written in a file."""
    return parse_spec({**spec.written(), **fields})


def _problem(error: ErrorDetails, spec_type: type[Spec], document: int | None) -> Problem:
    path = [str(part) for part in error["loc"] if part != "[key]"]
    if error["type"] == "extra_forbidden":
        hint = suggestion(path[0], spec_type.model_fields) if len(path) == 1 else "Remove it."
        message = f"there is no such field. {hint}"
    elif error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    elif error["type"] == "literal_error":
        message = f"{error['input']!r} is not a choice. Write {error['ctx']['expected']}."
    else:
        message = _WORDING.get(error["type"]) or error["msg"].replace("Input", "it") + "."
    return Problem(message, ".".join(path), document)
