"""Events from a pool whose provider also runs the work, as Kubernetes does."""

from msgspec.structs import replace

from tidelane.model.events import Event
from tidelane.model.hardware import Hardware

HELD_BACK = "held back by its pool: "


class NodeDescribed(Event, frozen=True):
    """What the provider leaves of a node has changed."""

    node: str
    left: Hardware
    obstacle: str = ""
    """Why the node can start nothing. What runs there goes on."""


class Disrupted(Event, frozen=True):
    """Someone else is ending an allocation, which is no failure of its own."""

    allocation: str
    cause: str


def within(found: Hardware, left: Hardware) -> Hardware:
    """The agent knows the devices best, and the provider everything else."""
    return replace(left, devices=found.devices, links=found.links, emulated=found.emulated)
