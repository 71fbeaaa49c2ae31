"""Keeping nodes for the first job that cannot start, while letting short jobs pass it."""

from typing import NamedTuple

from tidelane.core.placement.search import suits
from tidelane.core.state.free import book, fits
from tidelane.core.state.room import Room
from tidelane.core.state.state import State
from tidelane.model.records import Workload
from tidelane.model.states import TERMS
from tidelane.model.units import MINUTE, NEVER

PATIENCE_NS = 10 * MINUTE
"""How long a job waits before nodes are kept for it although nobody knows when they come free."""


class Reservation(NamedTuple):
    workload: str
    nodes: set[str]
    start_ns: int

    def barred_for(self, job: Workload, now_ns: int) -> set[str]:
        limit_ns = job.job.max_duration
        in_time = limit_ns is not None and now_ns + limit_ns <= self.start_ns != NEVER
        return set() if in_time else self.nodes


def reserve(state: State, job: Workload) -> Reservation | None:
    openings = sorted(
        (at_ns, len(room.allocations), name)
        for name, room in state.rooms.items()
        if suits(state, room, job) and (at_ns := _opening_ns(state, room, job)) is not None
    )[: job.job.nodes.least]
    if len(openings) < job.job.nodes.least:
        return None
    start_ns = openings[-1][0]
    if start_ns == NEVER and state.now < job.submitted_ns + PATIENCE_NS:
        return None
    return Reservation(job.id, {name for _, _, name in openings}, start_ns)


def _opening_ns(state: State, room: Room, job: Workload) -> int | None:
    """When the time limits of a node's jobs leave room; None if their ending is not enough."""
    free, hardware, at_ns = room.planned, room.node.hardware, state.now
    ending = (a for a in room.allocations.values() if not state.workloads[a.workload].is_service)
    for allocation in sorted(ending, key=lambda a: a.ends_ns):
        if fits(free, hardware, job.shape):
            break
        free = book(free, hardware, allocation, TERMS[allocation.stage].planned, -1)
        at_ns = allocation.ends_ns
    return at_ns if fits(free, hardware, job.shape) else None
