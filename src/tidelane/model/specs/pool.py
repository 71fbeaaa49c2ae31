"""A source of nodes."""

from typing import Literal

from tidelane.model.amounts import Span
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Nanoseconds, Range
from tidelane.model.units import MINUTE


class PoolSpec(Spec):
    type: Literal["pool"] = "pool"
    provider: Literal["hosts", "kubernetes", "slurm", "ec2"]
    nodes: Range = Span(0, 1)
    idle_timeout: Nanoseconds = 10 * MINUTE
    price: float = 0
    """Per GPU-hour."""
    emulate_gpus: bool = False
