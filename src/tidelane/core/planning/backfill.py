"""Keeping nodes for the first job that cannot start, while letting others pass that do no harm."""

from collections.abc import Collection, Iterable
from itertools import chain, islice
from typing import NamedTuple

from tidelane.core.placement.domains import by_domain
from tidelane.core.placement.search import selector_of, suits
from tidelane.core.planning.holdings import Holdings
from tidelane.core.planning.rights import Seniority
from tidelane.core.quota.queues import Queues
from tidelane.core.state.free import book, fits
from tidelane.core.state.room import Room
from tidelane.core.state.state import State
from tidelane.core.state.waiting import rank_of
from tidelane.model.records import Workload
from tidelane.model.states import LEAVING, TERMS
from tidelane.model.units import MINUTE, NEVER

PATIENCE_NS = 10 * MINUTE
"""How long a job waits before nodes are kept for it although nobody knows when they come free."""
NODES_COMPARED = 128
"""Where time limits say when nodes come free. Elsewhere the emptiest will do."""


class Reservation(NamedTuple):
    job: Workload
    nodes: frozenset[str]
    start_ns: int
    """`NEVER` if a job without a time limit is in the way."""

    def bars(self, state: State, other: Workload) -> bool:
        if self.start_ns != NEVER:
            return state.now + (other.job.max_duration or NEVER) > self.start_ns
        return state.now >= self.job.submitted_ns + PATIENCE_NS and not gives_way(
            state, other, self.job
        )


def gives_way(state: State, other: Workload, job: Workload) -> bool:
    """Whether `job` could displace `other` once the rest of its room is there."""
    if other.spec.preemption == "never":
        return False
    if other.spec.queue != job.spec.queue and state.part(Queues).have_guarantees:
        return False
    return rank_of(other) < rank_of(job) or Seniority(state, job).lets_pass(other)


def reserve(state: State, job: Workload, kept: Collection[str] = ()) -> Reservation | None:
    """The nodes that open first, or None if the ending of jobs is not enough.

    Nodes that are `kept` already win ties, since a reservation that wanders never fills.
    """
    count, within = job.job.nodes.least, job.job.within
    emptiest = state.part(Holdings).emptiest(job.shape, selector_of(state, job))
    rooms = chain(
        (state.rooms[name] for name in sorted(kept) if name in state.rooms),
        (room for room in emptiest if room.node.id not in kept),
    )
    openings: Iterable[tuple[Room, int]] = (
        (room, at_ns)
        for room in rooms
        if suits(state, room, job) and (at_ns := _opening_ns(state, room, job)) is not None
    )
    if not within:
        openings = islice(openings, count + (NODES_COMPARED if state.time_limited else 0))
    found = sorted(openings, key=lambda opening: opening[1])
    options = [d[:count] for d in (by_domain(found, within) if within else [found])]
    if not (options := [option for option in options if len(option) == count]):
        return None
    best = min(options, key=lambda option: option[-1][1])
    return Reservation(job, frozenset(room.node.id for room, _ in best), best[-1][1])


def _opening_ns(state: State, room: Room, job: Workload) -> int | None:
    """When the time limits of a node's jobs leave room; None if their ending is not enough."""
    free, hardware, at_ns = room.planned, room.node.hardware, state.now
    limited = [a for a in room.allocations.values() if a.ends_ns != NEVER]
    for allocation in sorted(limited, key=lambda a: a.ends_ns):
        if fits(free, hardware, job.shape):
            break
        free = book(free, hardware, allocation, TERMS[allocation.stage].planned, -1)
        at_ns = allocation.ends_ns
    if fits(free, hardware, job.shape):
        return at_ns
    free = room.empty
    for allocation in room.allocations.values():
        if allocation.workload in state.services or allocation.stage in LEAVING:
            free = book(free, hardware, allocation, TERMS[allocation.stage].planned)
    return NEVER if fits(free, hardware, job.shape) else None
