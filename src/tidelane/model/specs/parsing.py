"""Plain data into specs, with every fault put in words."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tidelane.model.errors import Problem, Refused, suggestion
from tidelane.model.specs.access import GrantSpec, OidcSpec
from tidelane.model.specs.base import Spec
from tidelane.model.specs.dataset import DatasetSpec
from tidelane.model.specs.governance import PolicySpec, PresetSpec, policy_of_manifest
from tidelane.model.specs.health_check import HealthCheckSpec
from tidelane.model.specs.money import BudgetSpec, PriceSpec
from tidelane.model.specs.node import NodeSpec
from tidelane.model.specs.notify import NotifierSpec
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.specs.pool_types import POOL_TYPES
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.specs.reservation import ReservationSpec
from tidelane.model.specs.simulation import SimulationSpec
from tidelane.model.specs.workloads import JobSpec, ServiceSpec

SPEC_TYPES: dict[str, type[Spec]] = {
    "job": JobSpec,
    "service": ServiceSpec,
    "queue": QueueSpec,
    "node": NodeSpec,
    "pool": PoolSpec,
    "dataset": DatasetSpec,
    "healthcheck": HealthCheckSpec,
    "reservation": ReservationSpec,
    "policy": PolicySpec,
    "preset": PresetSpec,
    "budget": BudgetSpec,
    "price": PriceSpec,
    "grant": GrantSpec,
    "oidc": OidcSpec,
    "notifier": NotifierSpec,
    "simulation": SimulationSpec,
}

MAX_PROBLEMS = 100

_WORDING = {
    "missing": "it is missing. Add it.",
    "dict_type": 'expected a mapping. Write "key: value" pairs.',
    "model_type": 'expected a mapping. Write "key: value" pairs.',
    "int_type": "expected a whole number.",
    "bool_parsing": "expected true or false.",
}


def parse_spec(data: object, document: int | None = None) -> Spec:
    """Raises `Refused` with every problem of the spec."""
    if not isinstance(data, Mapping):
        raise Refused(Problem('a spec is a mapping that starts like "type: job".', "", document))
    data = policy_of_manifest(data)
    given = {key: value for key, value in data.items() if value is not None}
    key = next((key for key in ("type", "Type", "TYPE") if key in given), "type")
    kind = given.pop(key, None)
    if not isinstance(kind, str) or (name := kind.strip().lower()) not in SPEC_TYPES:
        message = f"{kind!r:.80} is not a type of spec. {suggestion(str(kind)[:80], SPEC_TYPES)}"
        missing = 'it is missing. Add a line like "type: job".'
        raise Refused(Problem(missing if kind is None else message, "type", document))
    given["type"] = name
    spec_type = _pool_type(given, document) if name == "pool" else SPEC_TYPES[name]
    while True:
        try:
            return spec_type.model_validate(given)
        except ValidationError as error:
            # A default that depends on a wrong field is no fault of its own.
            faults = [e for e in error.errors() if e["type"] != "default_factory_not_called"]
            details = faults[:MAX_PROBLEMS]
        if not sum(_mend(given, detail, spec_type) for detail in details):
            raise Refused(*(_problem(detail, spec_type, document) for detail in details))


def _pool_type(given: dict[str, Any], document: int | None) -> type[Spec]:
    key = next((key for key in given if str(key).strip().lower() == "provider"), None)
    if key is None:
        raise Refused(Problem(_WORDING["missing"], "provider", document))
    if (provider := str(given[key]).strip().lower()) not in POOL_TYPES:
        message = f"{given[key]!r:.80} is not a choice. Write one of {', '.join(POOL_TYPES)}."
        raise Refused(Problem(message, "provider", document))
    return POOL_TYPES[provider]


def _mend(given: dict[str, Any], error: ErrorDetails, spec_type: type[Spec]) -> bool:
    """Put right what has only one meaning: `GPU-Memory`, `preemption: Never`, `priority: "5"`."""
    if len(error["loc"]) != 1 or (key := str(error["loc"][0])) not in given:
        return False
    value = given[key]
    if error["type"] == "extra_forbidden":
        field = key.strip().lower().replace("-", "_")
        if mended := field in spec_type.model_fields and field not in given:
            given[field] = given.pop(key)
        return mended
    if error["type"] == "literal_error" and isinstance(value, str):
        given[key] = value.strip().lower()
    elif error["type"] == "int_type" and re.fullmatch(r"[-+]?\d{1,18}(\.0+)?", str(value)):
        given[key] = int(str(value).partition(".")[0])
        return True
    return isinstance(value, str) and given[key] != value


def revised(spec: Spec, **fields: Any) -> Spec:
    """A copy with some fields given anew, as they would be written in a file."""
    return parse_spec({**spec.written(), **fields})


def _problem(error: ErrorDetails, spec_type: type[Spec], document: int | None) -> Problem:
    path = [str(part) for part in error["loc"] if part != "[key]"]
    if error["type"] == "extra_forbidden":
        owners = [name for name, pool in POOL_TYPES.items() if path[-1] in pool.model_fields]
        if issubclass(spec_type, PoolSpec) and owners and len(path) == 1:
            [provider] = (name for name, pool in POOL_TYPES.items() if pool is spec_type)
            message = f"it is for {' and '.join(owners)} pools, not {provider}. Remove it."
            return Problem(message, path[0], document)
        known = [field.alias or name for name, field in spec_type.model_fields.items()]
        hint = suggestion(path[0], known) if len(path) == 1 else "Remove it."
        return Problem(f"there is no such field. {hint}", ".".join(path), document)
    return Problem(cause_in_words(error), ".".join(path), document)


def cause_in_words(error: ErrorDetails) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "literal_error":
        return f"{error['input']!r} is not a choice. Write {error['ctx']['expected']}."
    return _WORDING.get(error["type"]) or error["msg"].replace("Input", "it") + "."
