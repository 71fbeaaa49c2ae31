"""Facts about nodes that their agents cannot find; in a simulation, the hardware itself."""

from typing import Annotated, Literal

from pydantic import Field

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Count, GpuAmount, Mebibytes, Milli, Name, Section, Text

Watts = Annotated[float, Field(ge=0, le=10**6, allow_inf_nan=False)]


class PowerFields(Section):
    idle_watts: Watts | None = None
    """What a whole node draws when it is on and has no work."""
    busy_watts: Watts | None = None
    """What it draws with every GPU at work."""
    off_watts: Watts | None = None
    """What its BMC draws while it is off."""


class NodeSpec(PowerFields, Spec):
    type: Literal["node"] = "node"
    count: Annotated[int, Field(ge=1, le=100_000, strict=True)] | None = None
    """Describes `NAME-0`, `NAME-1` and so on, in place of one node called `NAME`."""
    gpu: GpuAmount | None = None
    """Its accelerators, where the agent finds none by itself."""
    gpu_memory: Mebibytes | None = None
    """Memory per GPU. The default is known from the model."""
    cpu: Milli | None = None
    memory: Mebibytes | None = None
    cache: Mebibytes | None = None
    """The room for copies of data sets. The default is what its agent offers."""
    labels: dict[Text, Text] = Field(default_factory=dict)
    resources: dict[Name, Count] = Field(default_factory=dict)
    """Named resources of each node, such as `{qpu: 1}`."""
    topology: Text | None = None
    """A file with the output of `nvidia-smi topo -m`."""
    links: tuple[tuple[Count, ...], ...] | None = None
    """The link matrix that `topology` was read into."""
    numa: tuple[Count, ...] | None = None
    """The NUMA node of each GPU, which `topology` gives too."""

    def node_names(self) -> list[str]:
        return (
            [self.name] if self.count is None else [f"{self.name}-{i}" for i in range(self.count)]
        )
