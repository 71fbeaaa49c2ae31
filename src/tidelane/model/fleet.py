"""Machines that pools lend, what providers see of them, and the events that tell the core."""

from enum import StrEnum

from msgspec import Struct

from tidelane.model.events import Event
from tidelane.model.hardware import Hardware
from tidelane.model.records import Record
from tidelane.model.specs.pool import PoolSpec
from tidelane.model.units import NEVER


class MachineStage(StrEnum):
    REQUESTED = "requested"
    """The intent is on disk. The provider may or may not have heard of it."""
    STARTING = "starting"
    JOINED = "joined"
    CLOSING = "closing"
    """Its work is leaving."""
    RETURNING = "returning"
    """It costs, and counts toward its pool's limit, until it is seen gone."""


class Machine(Record, frozen=True):
    """A node that a pool was asked for, from the intent to the confirmed return.

    Its id is the name of its node.
    """

    pool: str
    request: str = ""
    """Shared by the machines that were asked for together, and never used again."""
    rank: int = 0
    """Its place in the request."""
    offer: str = ""
    stage: MachineStage = MachineStage.REQUESTED
    since_ns: int = 0
    gpus: int = 0
    price_micro: int = 0
    """Per GPU-hour."""
    standing: bool = False
    """It exists whether or not it is held, so its agent's joining proves nothing."""
    together: bool = False
    """It can be given back only with the rest of its request."""
    seen: bool = False
    """The provider has shown it, so its absence means that it is gone."""
    held: bool = False
    """The provider has granted it."""
    handle: str = ""
    """What the provider calls it, such as an instance or job id."""
    unsure_until_ns: int = 0
    """Until then it may exist although the provider does not show it."""
    surplus_since_ns: int | None = None
    leave_by_ns: int = NEVER
    """When its provider will take it away."""
    note: str = ""
    last_spec: PoolSpec | None = None
    """Set when its pool is deleted, since giving it back still needs the provider."""
    prepaid: bool = False
    """It is part of a reservation, so giving it back saves nothing."""
    ends_ns: int = NEVER
    """The end of its reservation, which its node may not know of."""
    choice: str = ""
    """Why it comes from this offer and no other, for people to read."""

    @property
    def rent_micro(self) -> int:
        """What giving it back would save, per GPU-hour."""
        return 0 if self.prepaid else self.price_micro


class Offer(Struct, frozen=True, omit_defaults=True):
    """One kind of node that a pool could get. Of equal prices, the earlier offer is tried first."""

    name: str
    hardware: Hardware = Hardware()
    """What is left out comes from the pool's spec. CPU and memory that stay 0 count as enough."""
    price: float | None = None
    """Per GPU-hour, if not the pool's."""
    nodes: tuple[str, ...] | None = None
    """The nodes of this kind, held or not, where they have names already. Else any number."""
    together: bool = False
    """The machines of one request come and go as one."""
    alike: tuple[str, ...] = ()
    """Labels whose value is not known yet, but will be the same throughout one request."""
    queues: bool = False
    """Requests wait in the provider's queue, so one that was recalled is made again at once."""
    ends_ns: int = NEVER
    """When its nodes must go back at the latest, as for maintenance or at the end of a block."""
    starts_ns: int = 0
    """No node of it can be had before then."""
    prepaid_left: int | None = None
    """For a capacity reservation or a block: how many of its nodes are unused, as the provider
    counts them. They are paid for either way, so `price` shows in statements and in no decision.
    """

    @property
    def prepaid(self) -> bool:
        return self.prepaid_left is not None


class InstanceState(StrEnum):
    PENDING = "pending"
    HELD = "held"
    ENDING = "ending"
    """The provider is taking it away, or is in the course of taking it back."""
    GONE = "gone"
    """Nothing of ours can run there any more. Absence from an inventory says the same."""
    UNKNOWN = "unknown"


class Instance(Struct, frozen=True, omit_defaults=True):
    """A machine as its provider sees it."""

    machine: str
    state: InstanceState
    handle: str = ""
    note: str = ""
    """Why it is pending, ending or gone."""
    ends_ns: int = NEVER
    """When an ending instance will be gone, if that is known."""


class Inventory(Struct, frozen=True, omit_defaults=True):
    offers: tuple[Offer, ...] = ()
    instances: tuple[Instance, ...] = ()
    """Every instance that has this cluster's and this pool's tag, known to the core or not."""
    trouble: str = ""
    """What is wrong with a part of the pool, while the rest works."""
    discarding: bool = False
    """The provider is still deleting, by itself, what a request began in a zone that ran short."""


class InventoryListed(Event, frozen=True):
    pool: str
    inventory: Inventory
    began_ns: int


class PoolFailed(Event, frozen=True):
    """The provider cannot be asked anything."""

    pool: str
    reason: str


class Requested(Event, frozen=True):
    """The one attempt at a request is over, for better or worse."""

    pool: str
    machines: tuple[str, ...]
    unsure_for_ns: int
    error: str = ""
    declined: bool = False
    """It is certain that nothing came of it."""


class ReturnFailed(Event, frozen=True):
    pool: str
    machines: tuple[str, ...]
    error: str
