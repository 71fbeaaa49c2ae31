"""When a job that waits could start, going by time limits, and who may pass it meanwhile."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from tidelane.core.placement.domains import by_domain
from tidelane.core.placement.feasibility import suits
from tidelane.core.placement.lending import is_lent_to
from tidelane.core.preemption.policy import is_backfill_for
from tidelane.core.quota.limits import Amounts
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import priority_of
from tidelane.core.state.queues import QuotaAccount
from tidelane.core.state.resources import book, fits
from tidelane.model.records import Allocation, Workload
from tidelane.model.states import LEAVING, STAGE_RESOURCES
from tidelane.model.units import NEVER

NODES_COMPARED = 128
"""Where time limits say when nodes come free. Elsewhere the emptiest will do."""


class Opening(NamedTuple):
    nodes: frozenset[str]
    start_ns: int
    """`NEVER` if a job without a time limit is in the way."""


def gives_way(state: ClusterState, job: Workload, holder: Workload) -> bool:
    """Whether the holder could preempt the job once the rest of its room is there."""
    if job.spec.preemption == "never":
        return False
    if job.spec.queue != holder.spec.queue and state.queues.have_guarantees:
        return False
    theirs, own = priority_of(job), priority_of(holder)
    return theirs < own or (theirs == own and is_backfill_for(holder, job))


def emptiest_first(state: ClusterState) -> list[NodeInfo]:
    """A plain scan, for those who ask seldom and must leave the scheduler's indexes alone."""
    return sorted(state.node_infos.values(), key=lambda info: len(info.allocations))


def earliest_nodes(
    state: ClusterState, job: Workload, infos: Iterable[NodeInfo], kept: Collection[str] = ()
) -> Opening | None:
    """The nodes that open first, or None if the ending of jobs is not enough.

    Nodes that are `kept` already win ties, since a reservation that wanders never fills.
    """
    count, within = job.spec.nodes.min, job.spec.within
    infos = chain(
        (state.node_infos[name] for name in sorted(kept) if name in state.node_infos),
        (info for info in infos if info.node.id not in kept),
    )
    openings: Iterable[tuple[NodeInfo, int]] = (
        (info, at_ns)
        for info in infos
        if suits(state, info, job) and (at_ns := _node_opens_ns(state, info, job)) is not None
        if at_ns == NEVER or is_lent_to(state, info.node.id, job, at_ns)
    )
    if not within:
        openings = islice(openings, count + (NODES_COMPARED if state.time_limited else 0))
    found = sorted(openings, key=lambda opening: opening[1])
    domains = by_domain(found, within) if within else [found]
    options = [
        Opening(frozenset(info.node.id for info, _ in domain[:count]), domain[count - 1][1])
        for domain in domains
        if len(domain) >= count
    ]
    return min(options, key=attrgetter("start_ns"), default=None)


def earliest_quota_ns(state: ClusterState, job: Workload, quota: Amounts) -> int | None:
    """When so much of these limits is free, or None if the ending of jobs is not enough."""
    excess = +Counter({a: a.planned + amount - a.limit for a, amount in quota.items()})
    if not excess:
        return state.now
    replicas = (replica for id_ in state.services for replica in state.members(id_))
    serving = sum((_counted(state, replica) for replica in replicas), Counter[QuotaAccount]())
    if any(serving[account] + amount > account.limit for account, amount in quota.items()):
        return None
    for at_ns, allocation in _endings(state, job, state.allocations.values()):
        if not (excess := excess - _counted(state, allocation)):
            return at_ns
    return NEVER


def _counted(state: ClusterState, allocation: Allocation) -> Counter[QuotaAccount]:
    counts = STAGE_RESOURCES[allocation.stage].planned.compute
    return Counter(dict(state.queues.charge_of(allocation).limited if counts else ()))


def _node_opens_ns(state: ClusterState, info: NodeInfo, job: Workload) -> int | None:
    free, hardware = info.planned, info.node.hardware
    if fits(free, hardware, job.shape):
        return state.now
    for at_ns, allocation in _endings(state, job, info.allocations.values()):
        free = book(free, hardware, allocation, STAGE_RESOURCES[allocation.stage].planned, -1)
        if fits(free, hardware, job.shape):
            return at_ns
    free = info.empty
    for allocation in info.allocations.values():
        if allocation.workload in state.services or allocation.stage in LEAVING:
            free = book(free, hardware, allocation, STAGE_RESOURCES[allocation.stage].planned)
    return NEVER if fits(free, hardware, job.shape) else None


def _endings(
    state: ClusterState, job: Workload, allocations: Iterable[Allocation]
) -> list[tuple[int, Allocation]]:
    """Those whose end is known, soonest first. What gives way to the job ends when it likes."""
    endings = []
    for each in allocations if state.time_limited else ():
        yields = gives_way(state, state.workloads[each.workload], job)
        if yields or each.ends_ns != NEVER:
            endings.append((state.now if yields else each.ends_ns, each))
    return sorted(endings, key=lambda ending: ending[0])
