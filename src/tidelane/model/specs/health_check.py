"""A site's own test of its nodes."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Command, Nanoseconds, Text
from tidelane.model.units import MINUTE, SECOND, roughly

MAX_TIMEOUT_NS = 10 * MINUTE


class HealthCheckSpec(Spec):
    """A script that each node runs before and between jobs. If it fails, the node is closed."""

    type: Literal["healthcheck"] = "healthcheck"
    run: Command
    """A shell line, or a list of arguments. The last line that it prints is the reason."""
    selector: dict[Text, Text] = Field(default_factory=dict)
    """The labels of the nodes that run it. The default is every node."""
    timeout: Annotated[Nanoseconds, Field(gt=0)] = 30 * SECOND
    """A run that takes longer is killed, and has failed."""
    every: Nanoseconds = 5 * MINUTE
    """The longest time between two runs, whether or not jobs start and end."""

    @field_validator("timeout")
    @classmethod
    def _is_short(cls, timeout: int) -> int:
        if timeout > MAX_TIMEOUT_NS:
            raise ValueError(f"it is above the limit of {roughly(MAX_TIMEOUT_NS)}.")
        return timeout

    @field_validator("every")
    @classmethod
    def _leaves_a_pause(cls, every: int) -> int:
        if every < SECOND:
            raise ValueError("it must be at least 1s.")
        return every
