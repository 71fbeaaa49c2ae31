"""Facts about nodes that their agents cannot find; in a simulation, the hardware itself."""

from typing import Annotated, Literal

from pydantic import Field

from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import Count, GpuAmount, Mebibytes, Milli, Name, Text


class NodeSpec(Spec):
    type: Literal["node"] = "node"
    count: Annotated[int, Field(ge=1, le=100_000, strict=True)] | None = None
    """Describes `NAME-0`, `NAME-1` and so on, in place of one node called `NAME`."""
    gpu: GpuAmount | None = None
    """Its accelerators, where the agent finds none by itself."""
    gpu_memory: Mebibytes | None = None
    """Memory per GPU. The default is known from the model."""
    cpu: Milli | None = None
    memory: Mebibytes | None = None
    labels: dict[Text, Text] = Field(default_factory=dict)
    resources: dict[Name, Count] = Field(default_factory=dict)
    """Named resources of each node, such as `{qpu: 1}`."""
    topology: Text | None = None
    """A file with the output of `nvidia-smi topo -m`."""
    links: tuple[tuple[Count, ...], ...] | None = None
    """The link matrix that `topology` was read into."""

    def node_names(self) -> list[str]:
        return (
            [self.name] if self.count is None else [f"{self.name}-{i}" for i in range(self.count)]
        )
