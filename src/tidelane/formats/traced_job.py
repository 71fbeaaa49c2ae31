"""One job of a trace, whatever its format."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class TracedJob(NamedTuple):
    name: str
    """Empty where the trace has none."""
    submit_s: float
    """From the start of the trace, or since 1970."""
    duration_s: float
    gpus: float
    """In all. What is above one node's GPUs becomes a gang."""
    fields: Mapping[str, Any] = {}
    """Fields of a job spec that the trace states, as they would be written in a file."""
    owner: str = ""
