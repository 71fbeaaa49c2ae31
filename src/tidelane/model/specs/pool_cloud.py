"""The fields that every cloud's pool has."""

from typing import ClassVar, Literal

from pydantic import Field, field_validator

from tidelane.model.amounts import Span
from tidelane.model.specs.fields import Mebibytes, Nanoseconds, Range, Text, Texts
from tidelane.model.specs.pool import PoolSpec, Price
from tidelane.model.units import MINUTE

_MARKETS = {"true": True, "yes": True, "false": False, "no": False, "prefer": "prefer"}


class CloudPoolSpec(PoolSpec):
    ANCHORS: ClassVar[tuple[str, ...]] = ("region",)

    nodes: Range = Span(0, 1)
    start_timeout: Nanoseconds = 20 * MINUTE
    shared_files: bool = False
    region: Text | None = None
    instance_type: Texts = ()
    """One machine type, or several to fall back on."""
    image: Text | None = None
    """It needs the GPU driver, and Tidelane or a `setup` line that installs it."""
    spot: bool | Literal["prefer"] = False
    """True for spot only; `prefer` falls back to on-demand."""
    spot_price: Price | None = None
    """What to count for a spot GPU-hour. The default is `price`."""
    zones: Texts = ()
    """Zones to try in order."""
    reservations: Texts = ()
    """Capacity that is paid for already. It is used before anything is rented."""
    reserved_only: bool = False
    """It rents nothing beyond its reservations."""
    reserved_price: Price | None = None
    """What to count for a reserved GPU-hour in statements. The default is `price`."""
    disk: Mebibytes | None = None
    """The size of the boot disk."""
    disk_type: Text | None = None
    """Its type, in the cloud's own word."""
    tags: dict[Text, Text] = Field(default_factory=dict)
    """More tags for instances and their disks."""
    setup: Text | None = None
    """Shell lines that run as root before the agent starts."""

    @field_validator("spot", mode="before")
    @classmethod
    def _is_a_market(cls, value: object) -> object:
        word = str(value).strip().lower()
        if word not in _MARKETS:
            raise ValueError(f"{value!r:.80} is not a choice. Write true, false or prefer.")
        return _MARKETS[word]

    @property
    def required(self) -> tuple[str, ...]:
        return "reservations" if self.reserved_only else "instance_type", "image"
