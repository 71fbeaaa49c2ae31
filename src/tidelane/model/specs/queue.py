"""A team's share of the fleet."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Count, Milli, Name, Nanoseconds, Section, Text, Texts
from tidelane.model.units import MINUTE, format_milli, format_size, parse_size

ANY_MODEL, CPU, MEMORY = "*", "cpu", "memory"
DEFAULT_MAX_GRACE_NS = 10 * MINUTE
_KEYS = {"GPU": ANY_MODEL, "CPU": CPU}


def _by_resource(value: Any, thousandths: ValidatorFunctionWrapHandler) -> dict[str, int]:
    given = value if isinstance(value, dict) else {ANY_MODEL: value}
    amounts = {str(name).upper(): amount for name, amount in given.items()}
    # Memory is a size. With a bare number the key names a GPU model, and `apply` warns of that.
    size = amounts.pop("MEMORY") if isinstance(amounts.get("MEMORY"), str) else None
    quota: dict[str, int] = thousandths({_KEYS.get(key, key): n for key, n in amounts.items()})
    return quota if size is None else quota | {MEMORY: parse_size(size) * 1000}


def format_quota(resource: str, amount: int) -> str | int | float:
    return format_size(amount // 1000) if resource == MEMORY else format_milli(amount)


def _written(quota: dict[str, int]) -> object:
    amounts = {key: format_quota(key, amount) for key, amount in quota.items()}
    return amounts[ANY_MODEL] if list(amounts) == [ANY_MODEL] else amounts


Quota = Annotated[
    dict[Text, Milli],
    WrapValidator(_by_resource),
    PlainSerializer(_written),
    WithJsonSchema(
        {"type": ["number", "object"], "additionalProperties": {"type": ["number", "string"]}}
    ),
]
"""Thousandths of each resource. Models and named resources are in upper case."""


class SlurmNames(Section):
    """A script's job goes to the queue if it matches each of the lists that are given."""

    partitions: tuple[Name, ...] = ()
    """Values of `--partition`."""
    accounts: tuple[Name, ...] = ()
    """Values of `--account`."""
    qos: tuple[Name, ...] = ()
    """Values of `--qos`."""


class QueueSpec(Spec):
    type: Literal["queue"] = "queue"
    parent: Name | None = None
    guarantee: Quota = Field(default_factory=dict)
    """What it can always get: GPUs, or `{H100: 16, cpu: 256, memory: 2TiB}`. Idle, it is lent."""
    limit: Quota = Field(default_factory=dict)
    """The most that it may hold, written the same way. Named resources count too."""
    weight: Annotated[float, Field(gt=0, le=10**6)] = 1
    """Its part of what is not guaranteed, against its siblings' weights."""
    moves_per_hour: Count = 10
    """How many of its running jobs may be moved in an hour, to gather GPUs or to leave bad ones.
    With 0 they do not leave rented nodes either.
    """
    max_grace: Nanoseconds | None = None
    """The most `grace` that its work gets. The default is its parent's, or 10m for members."""
    members: Texts | None = None
    """Who may use it. Without this it is open to all."""
    slurm: SlurmNames | None = None
    """The partitions, accounts and QOS by which Slurm scripts ask for it."""
