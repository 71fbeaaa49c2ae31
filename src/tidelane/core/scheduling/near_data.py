"""Placing work as if its data had been fetched, in widening rings around that data."""

from collections.abc import Set
from functools import partial
from typing import NamedTuple

from tidelane.core.preemption.claim import Claim, Grounds
from tidelane.core.preemption.policy import might_preempt
from tidelane.core.scheduling.attempt import Scheduler
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.data import NodeTest
from tidelane.model.data import CopyStage
from tidelane.model.records import Allocation, Workload


class Ring(NamedTuple):
    has_it: NodeTest
    among: Set[str] | None = None


def rings_around(state: ClusterState, workload: Workload, may_use: NodeTest) -> list[Ring]:
    """Nodes that have the data or are fetching it, then those that get it free, and then all."""
    data, names = state.data, workload.spec.data
    distance = partial(data.distance, workload)
    near = data.nodes_with_all(names, CopyStage.READY, CopyStage.FETCHING)
    rings = [Ring(lambda info: not distance(info).transfer.mib and may_use(info), near)]
    sources = (source for name in names for source in data.datasets[name].sources)
    if any(source.price for source in sources):
        rings.append(Ring(lambda info: distance(info).is_free and may_use(info)))
    return [*rings, Ring(may_use)]


def place_as_if_fetched(scheduler: Scheduler, claim: Claim, may_use: NodeTest) -> list[Allocation]:
    """Offline work would rather fetch than preempt; online work cannot wait.

    Returns what it has booked, which the caller is to roll back.
    """
    state, workload = scheduler.state, claim.workload
    if not state.data.datasets.keys() >= set(workload.spec.data):
        return []  # A service has been rolled back to a revision whose data set is gone.
    rings, polite = rings_around(state, workload, may_use), claim._replace(grounds=Grounds.NONE)
    attempts = [(polite, ring) for ring in rings]
    if might_preempt(state, claim):
        attempts += [(claim, ring) for ring in rings]
        if workload.spec.tier == "online":
            attempts[0] = attempts.pop(len(rings))
    before = {member.id for member in state.members(workload.id)}
    for each, ring in (attempt for attempt in attempts if attempt[1].among != set()):
        with state.data.assuming(workload, *ring):
            if not scheduler.try_schedule(each).blocked:
                break
    return [member for member in state.members(workload.id) if member.id not in before]
