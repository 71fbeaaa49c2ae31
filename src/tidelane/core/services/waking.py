"""Which sleepers wake, so that the fewest GPUs stand idle around them.

A replica that wakes under a job takes all that job's GPUs from it. So the next to wake are those
whose cards are free already, then those under the smallest job. Large jobs are disturbed last,
wherever they were placed.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter

from tidelane.core.preemption.cost import SLIGHTEST_NS, estimated_cost_ns
from tidelane.core.services.replica_index import ReplicaIndex, computes
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import need
from tidelane.model.records import Allocation

_UNCLAIMED = attrgetter("unclaimed_mib")


def wake(
    state: ClusterState,
    index: ReplicaIndex,
    count: int,
    try_one: Callable[[Allocation], bool],
    excluded: Container[str] = (),
    only_free: bool = False,
) -> int:
    """Returns how many are on their way."""
    woken, refused = 0, set[str]()
    while woken < count and (sleepers := _next(state, index, excluded, refused, only_free)):
        for sleeper in sleepers[: count - woken]:
            if try_one(sleeper):
                woken += 1
            else:
                refused.add(sleeper.id)
    return woken


def _next(
    state: ClusterState,
    index: ReplicaIndex,
    excluded: Container[str],
    refused: set[str],
    only_free: bool,
) -> list[Allocation]:
    """Sleepers on one node, to be woken in this order."""
    awake, asleep = index.awake.on, index.asleep.on

    def fullest_first(names: Iterable[str]) -> Iterator[list[Allocation]]:
        for name in sorted(names, key=lambda name: (-len(awake.get(name, ())), name)):
            sleepers = [each for each in asleep[name].values() if each.id not in refused]
            if sleepers and name not in excluded and state.node_infos[name].open:
                yield sleepers

    for names in (awake.keys() & asleep.keys(), _with_idle_cards(state, asleep)):
        for sleepers in fullest_first(names):
            if unhindered := [sleeper for sleeper in sleepers if _is_free(state, sleeper)]:
                return unhindered
    best, best_cost_ns = list[Allocation](), 0
    for sleepers in fullest_first(() if only_free else asleep):
        costs = [_wake_cost_ns(state, sleeper) for sleeper in sleepers]
        if (cost_ns := min(costs)) < best_cost_ns or not best:
            best = [each for each, cost in zip(sleepers, costs, strict=True) if cost == cost_ns]
            best_cost_ns = cost_ns
            if cost_ns <= SLIGHTEST_NS:
                break
    return best


def _with_idle_cards(state: ClusterState, names: Iterable[str]) -> Iterator[str]:
    return (
        name for name in names if max(map(_UNCLAIMED, state.node_infos[name].planned.cards)) > 0
    )


def _is_free(state: ClusterState, sleeper: Allocation) -> bool:
    for member in state.gang(sleeper):
        info = state.node_infos[member.node]
        for index in member.devices:
            card = info.planned.cards[index]
            wanted = need(member.shape, info.node.hardware.devices[index].memory_mib)
            if (
                card.replica_milli < wanted.replica_milli
                or card.unclaimed_mib < wanted.unclaimed_mib
            ):
                return False
    return True


def _wake_cost_ns(state: ClusterState, sleeper: Allocation) -> int:
    """To the work on any card of any of its nodes, with each gang counted once."""
    costs: dict[str, int] = {}
    for member in state.gang(sleeper):
        devices = set(member.devices)
        for other in state.node_infos[member.node].allocations.values():
            if not devices.isdisjoint(other.devices) and computes(other):
                gang = other.id if other.workload in state.services else other.workload
                costs[gang] = estimated_cost_ns(state, other)
    return sum(costs.values())
