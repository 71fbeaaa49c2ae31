"""Events from a pool whose provider also runs the work, as Kubernetes does."""

from collections.abc import Sequence

from msgspec.structs import replace

from tidelane.model.events import Event
from tidelane.model.hardware import DeviceLink, Hardware
from tidelane.model.records import Node
from tidelane.model.shape import Shape
from tidelane.model.specs.node_choice import NOT_IN
from tidelane.model.specs.workloads import WorkloadSpec
from tidelane.model.states import ClosedBy

PORT_LABEL = "tidelane.dev/port"
"""On a service that stands for a user's pod, the port that its callers use."""
VIRTUAL_MACHINE_LABEL = "tidelane.dev/virtual-machine"
"""On a job that stands for one of KubeVirt's."""


class NodeDescribed(Event, frozen=True):
    """What the provider leaves of a node has changed."""

    node: str
    left: Hardware
    obstacle: str = ""
    """Why the node can start nothing. What runs there goes on."""


class NodesExcluded(Event, frozen=True):
    """The provider's own rules keep a workload off these nodes, and no longer off any others."""

    workload: str
    nodes: tuple[str, ...]


class Disrupted(Event, frozen=True):
    """Someone else is ending an allocation, which is no failure of its own."""

    allocation: str
    cause: str


def is_adopted(service: WorkloadSpec) -> bool:
    """Whether its one replica is a pod that a controller made.

    The controller would only make it again, so it is neither moved nor stopped for lack of demand.
    """
    return PORT_LABEL in service.labels and "pool" in service.selector


def own_port(service: WorkloadSpec) -> int:
    """0 unless it is adopted."""
    port = service.labels[PORT_LABEL] if is_adopted(service) else ""
    return int(port) if port.isdecimal() and len(port) <= 5 else 0


def excluded_nodes(shape: Shape) -> set[str]:
    return set(dict(shape.selector).get(NOT_IN, "").split(",")) - {""}


def excluding(nodes: Sequence[str]) -> dict[str, str]:
    """As a term of a selector."""
    return {NOT_IN: f",{','.join(nodes)},"} if nodes else {}


def within(found: Hardware, left: Hardware) -> Hardware:
    """The agent knows its devices best, and the provider all else, such as those it cannot see."""
    seen = tuple(device for device in found.devices if not device.passthrough)
    unseen = tuple(device for device in left.devices if device.passthrough)
    rows, apart = found.links[: len(seen)], (DeviceLink.SYSTEM.value,) * len(unseen)
    links = tuple(row[: len(seen)] + apart for row in rows)
    if links:
        links += ((DeviceLink.SYSTEM.value,) * len(links[0]),) * len(unseen)
    left = replace(left, emulated=found.emulated, moves_no_data=found.moves_no_data)
    return replace(left, devices=seen + unseen, links=links)


def held_back(node: Node, obstacle: str) -> Node:
    """The node with its provider's obstacle, or without one, unless something else closes it."""
    if node.closed_by not in (ClosedBy.NOBODY, ClosedBy.PROVIDER):
        return node
    if obstacle:
        return node.cordoned(ClosedBy.PROVIDER, obstacle)
    return replace(node, closed="", closed_by=ClosedBy.NOBODY)
