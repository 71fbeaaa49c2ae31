"""The fields that say how many replicas a service gets."""

from typing import Annotated

from pydantic import Field

from tidelane.model.amounts import Span
from tidelane.model.specs.fields import Nanoseconds, Range, Section
from tidelane.model.units import MINUTE


class ScalingFields(Section):
    replicas: Range = Span(1, 1)
    """How many replicas it may have. Within a range they follow demand."""
    concurrency: Annotated[int, Field(ge=1, le=100_000, strict=True)] = 8
    """Requests that one replica takes at once."""
    idle_timeout: Nanoseconds = MINUTE
    """How long a replica stays after demand last needed it."""
