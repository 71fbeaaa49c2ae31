"""A site's own test of its nodes."""

from typing import Annotated, Literal

from pydantic import Field

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Command, Nanoseconds, Text
from tidelane.model.units import MINUTE, SECOND


class HealthCheckSpec(Spec):
    """A script that each node runs before and between jobs. If it fails, the node is closed."""

    type: Literal["healthcheck"] = "healthcheck"
    run: Command
    """A shell line, or a list of arguments. The last line that it prints is the reason."""
    selector: dict[Text, Text] = Field(default_factory=dict)
    """The labels of the nodes that run it. The default is every node."""
    timeout: Annotated[Nanoseconds, Field(gt=0, le=10 * MINUTE)] = 30 * SECOND
    """A run that takes longer is killed, and has failed."""
    every: Annotated[Nanoseconds, Field(ge=SECOND)] = 5 * MINUTE
    """The longest time between two runs, whether or not jobs start and end."""
