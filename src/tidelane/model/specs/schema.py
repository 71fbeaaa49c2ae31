"""Spec files as JSON Schema, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, models_json_schema
from pydantic_core.core_schema import ModelSchema

from tidelane.model.specs.descriptions import descriptions_of
from tidelane.model.specs.parsing import SPEC_TYPES
from tidelane.model.specs.pool_types import POOL_TYPES

_MODE: JsonSchemaMode = "validation"


class _Described(GenerateJsonSchema):
    ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}

    def model_schema(self, schema: ModelSchema) -> dict[str, Any]:
        definition = super().model_schema(schema)
        for name, text in descriptions_of(schema["cls"]).items():
            definition["properties"][name]["description"] = text
        return definition


def json_schema() -> dict[str, Any]:
    """It picks by `type` with if and then, since editors word the errors of a oneOf badly."""
    plain = {name: kind for name, kind in SPEC_TYPES.items() if name != "pool"}
    kinds = [(kind, _MODE) for kind in (*plain.values(), *POOL_TYPES.values())]
    refs, schema = models_json_schema(kinds, schema_generator=_Described)
    for definition in schema["$defs"].values():
        for name, field in definition.get("properties", {}).items():
            field.pop("default", None)  # They are in the core's units, not as people write them.
            definition["properties"][name] = _as_read(field)
    pool = _chosen_by("provider", {name: refs[kind, _MODE] for name, kind in POOL_TYPES.items()})
    choices = {name: refs[kind, _MODE] for name, kind in plain.items()} | {"pool": pool}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Tidelane spec",
        "type": "object",
        **_chosen_by("type", choices),
        **schema,
    }


def _chosen_by(key: str, choices: dict[str, Any]) -> dict[str, Any]:
    return {
        "required": [key],
        "properties": {key: {"enum": list(choices)}},
        "allOf": [
            {"if": {"properties": {key: {"const": name}}, "required": [key]}, "then": then}
            for name, then in choices.items()
        ],
    }


def _as_read(field: dict[str, Any]) -> dict[str, Any]:
    """Spec files may have a number where text is meant, and one text where a list of them is."""
    field = dict(field)
    if "anyOf" in field:
        field["anyOf"] = [_as_read(choice) for choice in field["anyOf"]]
    if isinstance(values := field.get("additionalProperties"), dict):
        field["additionalProperties"] = _as_read(values)
    if field.get("type") == "string" and not {"enum", "const"} & field.keys():
        field["type"] = ["string", "number", "boolean"]
    elif field.get("type") == "array" and field.get("items", {}).get("type") == "string":
        field |= {"type": ["array", "string", "number"], "items": _as_read(field["items"])}
    return field
