"""Keeping nodes for the first job that cannot start, while letting others pass that do no harm."""

from collections.abc import Collection, Iterable
from itertools import chain, islice
from typing import NamedTuple

from tidelane.core.placement.domains import by_domain
from tidelane.core.placement.search import selector_of, suits
from tidelane.core.preemption.policy import Seniority
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import priority_of
from tidelane.core.state.resources import book, fits
from tidelane.model.records import Workload
from tidelane.model.states import LEAVING, STAGE_RESOURCES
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

    def bars(self, state: ClusterState, other: Workload) -> bool:
        if self.start_ns != NEVER:
            return state.now + (other.job.max_duration or NEVER) > self.start_ns
        return state.now >= self.job.submitted_ns + PATIENCE_NS and not gives_way(
            state, other, self.job
        )


def gives_way(state: ClusterState, other: Workload, job: Workload) -> bool:
    """Whether `job` could displace `other` once the rest of its room is there."""
    if other.spec.preemption == "never":
        return False
    if other.spec.queue != job.spec.queue and state.queues.have_guarantees:
        return False
    return priority_of(other) < priority_of(job) or Seniority(state, job).lets_pass(other)


def reserve(state: ClusterState, job: Workload, kept: Collection[str] = ()) -> Reservation | None:
    """The nodes that open first, or None if the ending of jobs is not enough.

    Nodes that are `kept` already win ties, since a reservation that wanders never fills.
    """
    count, within = job.job.nodes.min, job.job.within
    emptiest = state.victim_index.emptiest(job.shape, selector_of(state, job))
    infos = chain(
        (state.node_infos[name] for name in sorted(kept) if name in state.node_infos),
        (info for info in emptiest if info.node.id not in kept),
    )
    openings: Iterable[tuple[NodeInfo, int]] = (
        (info, at_ns)
        for info in infos
        if suits(state, info, job) and (at_ns := _opening_ns(state, info, job)) is not None
    )
    if not within:
        openings = islice(openings, count + (NODES_COMPARED if state.time_limited else 0))
    found = sorted(openings, key=lambda opening: opening[1])
    options = [d[:count] for d in (by_domain(found, within) if within else [found])]
    if not (options := [option for option in options if len(option) == count]):
        return None
    best = min(options, key=lambda option: option[-1][1])
    return Reservation(job, frozenset(info.node.id for info, _ in best), best[-1][1])


def _opening_ns(state: ClusterState, info: NodeInfo, job: Workload) -> int | None:
    """When the time limits of a node's jobs leave room; None if their ending is not enough."""
    free, hardware, at_ns = info.planned, info.node.hardware, state.now
    limited = [a for a in info.allocations.values() if a.ends_ns != NEVER]
    for allocation in sorted(limited, key=lambda a: a.ends_ns):
        if fits(free, hardware, job.shape):
            break
        free = book(free, hardware, allocation, STAGE_RESOURCES[allocation.stage].planned, -1)
        at_ns = allocation.ends_ns
    if fits(free, hardware, job.shape):
        return at_ns
    free = info.empty
    for allocation in info.allocations.values():
        if allocation.workload in state.services or allocation.stage in LEAVING:
            free = book(free, hardware, allocation, STAGE_RESOURCES[allocation.stage].planned)
    return NEVER if fits(free, hardware, job.shape) else None
