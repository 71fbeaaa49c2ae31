"""What one attempt to schedule asks for, and on what grounds it may preempt."""

from collections.abc import Callable, Collection, Sequence
from enum import Flag, auto
from typing import NamedTuple

from tidelane.core.state.resources import Placement
from tidelane.model.records import Allocation, Workload


class Grounds(Flag):
    NONE = 0
    PRIORITY = auto()
    """Work of a lower priority, and any offline work if the claim is online."""
    GUARANTEE = auto()
    """What other queues have borrowed, if the claim is within its own queue's guarantee."""
    EXTRAS = auto()
    """What elastic jobs and services of its priority hold beyond their minimum."""
    BACKFILLERS = auto()
    """Younger, smaller jobs of its priority that can offload, which it let pass while it waited."""
    AGE = auto()
    """Any younger job of its priority. Otherwise they would keep a suspended gang out for good."""
    CROWDED = auto()
    """Also backfillers that have to be evicted, for what offloaded jobs left on their cards."""


USUAL = Grounds.PRIORITY | Grounds.GUARANTEE


class Claim(NamedTuple):
    workload: Workload
    members: int
    grounds: Grounds = USUAL
    max_members: int = 0
    """An elastic job takes up to so many, if they are free."""
    excluded: Collection[str] = frozenset()
    """Nodes that it must not use."""
    placements: Sequence[Placement] = ()
    """The very devices, if it can use no others."""
    resuming: Sequence[Allocation] = ()
    """The suspended members that are to have their devices back."""
    essential: bool = True
    """False for a job's members and a service's replicas beyond their minimum."""
    dry_run: bool = False
    floors: Callable[[Workload], int] | None = None
    """How many awake replicas each service keeps against it, where that is above its minimum."""

    def to_resume(self, gang: Sequence[Allocation]) -> "Claim":
        placements = [Placement(member.node, member.devices) for member in gang]
        return self._replace(members=len(gang), placements=placements, resuming=gang)
