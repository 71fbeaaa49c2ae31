"""A team's share of the fleet."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Count, Milli, Name, Text, Texts
from tidelane.model.units import format_milli

ANY_MODEL = "*"


def _by_model(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(model).upper(): amount for model, amount in value.items()}
    return {ANY_MODEL: value}


def _written(quota: dict[str, int]) -> object:
    amounts = {model: format_milli(milli) for model, milli in quota.items()}
    return amounts[ANY_MODEL] if list(amounts) == [ANY_MODEL] else amounts


Quota = Annotated[
    dict[Text, Milli],
    BeforeValidator(_by_model),
    PlainSerializer(_written),
    WithJsonSchema({"type": ["number", "object"], "additionalProperties": {"type": "number"}}),
]


class QueueSpec(Spec):
    type: Literal["queue"] = "queue"
    parent: Name | None = None
    guarantee: Quota = Field(default_factory=dict)
    """GPUs that it can always get, in all or by model. What it leaves idle is lent."""
    limit: Quota = Field(default_factory=dict)
    """The most GPUs that it may hold, in all or by model."""
    weight: Annotated[float, Field(gt=0, le=10**6)] = 1
    """Its part of what is not guaranteed, against its siblings' weights."""
    moves_per_hour: Count = 10
    """How many of its running jobs may be moved in an hour, to gather GPUs or to leave bad ones."""
    members: Texts | None = None
    """Who may use it. Without this it is open to all."""
