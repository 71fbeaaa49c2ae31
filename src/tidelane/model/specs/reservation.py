"""Nodes that are kept for a queue, or emptied for maintenance, from a given time."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from tidelane.model.calendar import parse_begin, zone_of
from tidelane.model.hardware import Pairs
from tidelane.model.specs.base import Spec
from tidelane.model.specs.fields import GpuAmount, Name, Nanoseconds, Text
from tidelane.model.specs.node_choice import IN, NodeNames
from tidelane.model.specs.timing import Begin, Zone
from tidelane.model.units import WHOLE_GPU

MAX_REASON = 200


class ReservationSpec(Spec):
    """Keeps whole nodes for a queue, or empties them for maintenance."""

    model_config = ConfigDict(serialize_by_alias=True)

    type: Literal["reservation"] = "reservation"
    selector: dict[Text, Text] | None = None
    """The labels of its nodes. `{}` is every node."""
    node_list: NodeNames = ()
    """The names of its nodes."""
    gpu: GpuAmount | None = None
    """How many GPUs it keeps in all, such as `H100:16`. It takes whole nodes to get them."""
    from_: Begin = Field("0s", alias="from")
    """When it begins: a time such as `2027-03-29T22:00`, or a delay from when it is applied."""
    lasts: Annotated[Nanoseconds, Field(gt=0)] | None = None
    """Without it, it lasts until it is deleted."""
    timezone: Zone = "UTC"
    """Where the time in `from` is read."""
    queue: Name | None = None
    """The queue that may use the nodes, with those below it. Without one it is maintenance."""
    reason: Annotated[Text, Field(max_length=MAX_REASON)] = ""
    """Shown to everyone whose work it moves or keeps waiting."""

    @model_validator(mode="after")
    def _names_its_nodes(self) -> Self:
        if self.selector is None and not self.node_list and self.gpu is None:
            raise ValueError(
                'say what it keeps, with "selector", "node_list" or "gpu". '
                'For every node, write "selector: {}".'
            )
        if self.gpu and self.gpu.milli < WHOLE_GPU:
            raise ValueError('it keeps whole GPUs. Write "gpu: 1" or more.')
        return self

    @property
    def terms(self) -> Pairs:
        """What a node must match to be one of its nodes."""
        named = {IN: f",{','.join(self.node_list)},"} if self.node_list else {}
        return tuple(sorted(((self.selector or {}) | named).items()))

    def start_ns(self, now_ns: int) -> int:
        return parse_begin(self.from_, now_ns, zone_of(self.timezone))
