"""A source of nodes. Each provider has a type of its own, which `pool_types` lists."""

from collections.abc import Set
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from tidelane.model.amounts import MAX_SPAN, Span
from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import (
    Count,
    GpuAmount,
    Mebibytes,
    Milli,
    Nanoseconds,
    Range,
    Text,
)
from tidelane.model.specs.node import PowerFields
from tidelane.model.specs.simulation import PoolSimulation
from tidelane.model.units import MINUTE, SECOND, roughly

Price = Annotated[float, Field(ge=0, le=10**6, allow_inf_nan=False)]


class PoolSpec(PowerFields, Spec):
    ANCHORS: ClassVar[tuple[str, ...]] = ()

    type: Literal["pool"] = "pool"
    provider: str
    nodes: Range = Span(0, MAX_SPAN)
    """The minimum and maximum number of nodes that it holds."""
    reserve: Count = 0
    """Idle nodes to keep ready."""
    idle_timeout: Nanoseconds = 10 * MINUTE
    """How long a node must be surplus before it is given back."""
    price: Price = 0
    """Per GPU-hour."""
    patience: Nanoseconds = 0
    """How long offline work waits for other nodes before one is added here."""
    online_only: bool = False
    """Only online work makes it add a node."""
    lead_time: Nanoseconds = 5 * MINUTE
    """The usual time from asking for a node to its joining."""
    start_timeout: Nanoseconds = 15 * MINUTE
    """A node that has not joined by then is given back."""
    max_duration: Nanoseconds | None = None
    """How long each node is kept at most, counted from when it joins."""
    lease: Nanoseconds | None = None
    """A node that is cut off for this long ends its work, which is then queued again."""
    gpu: GpuAmount | None = None
    """What each node has, where the provider cannot tell."""
    gpu_memory: Mebibytes | None = None
    cpu: Milli | None = None
    memory: Mebibytes | None = None
    labels: dict[Text, Text] = Field(default_factory=dict)
    """Labels of its nodes."""
    shared_files: bool = True
    """False if its nodes lack users' folders, so that workdirs are uploaded."""
    emulate_gpus: bool = False
    """Its agents emulate their GPUs, for test beds that have none."""
    simulate: PoolSimulation | None = None
    """What its provider does in a simulation. A live pool ignores it."""

    @field_validator("lease")
    @classmethod
    def _outlasts_a_hiccup(cls, lease_ns: int | None) -> int | None:
        if lease_ns is not None and lease_ns < 10 * SECOND:
            raise ValueError("a short stall would end all work. Write at least 10s.")
        return lease_ns

    @property
    def borrows(self) -> bool:
        """Whether its nodes are someone else's, and take work only while they are lent."""
        return True

    @property
    def switched(self) -> Set[str]:
        """The nodes that it powers on and off."""
        return frozenset()

    @property
    def autoscaled(self) -> bool:
        """Whether someone else's autoscaler adds the nodes that it asks for."""
        return False

    @property
    def elastic(self) -> bool:
        return self.borrows or bool(self.switched)

    @property
    def anchors(self) -> dict[str, object]:
        """The fields that say where its machines are. Changing one would lose them."""
        return {field: getattr(self, field) for field in ("provider", *self.ANCHORS)}

    @property
    def required(self) -> tuple[str, ...]:
        """The fields that a live pool needs and a simulated one does not."""
        return ()

    def check_runnable(self) -> None:
        if missing := [field for field in self.required if not getattr(self, field)]:
            raise Refused(*(Problem("it is missing. Add it.", field) for field in missing))
        self.check_lead_time()

    def check_lead_time(self) -> None:
        if "lead_time" in self.model_fields_set and self.lead_time > self.start_timeout:
            message = (
                f"it is above start_timeout ({roughly(self.start_timeout)}), so every node would "
                "go back before it joins. Raise start_timeout."
            )
            raise Refused(Problem(message, "lead_time"))
