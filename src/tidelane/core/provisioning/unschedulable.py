"""Work that has no room, and whether it may have a node got for it."""

from collections.abc import Iterator
from typing import NamedTuple

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import priority_of
from tidelane.model.records import AdmissionHold, Workload
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.states import STAGE_RESOURCES

MAX_PER_LINE = 4096


class Need(NamedTuple):
    """Equal requests in their order. When one finds no room, neither do the rest."""

    workloads: list[Workload]
    """A service is listed once for each replica."""


def needs(state: ClusterState, ahead_ns: int) -> list[Need]:
    found = [Need(replicas) for replicas in _missing_replicas(state, ahead_ns) if replicas]
    found += [
        Need([state.workloads[id_] for _, id_ in line[:MAX_PER_LINE]])
        for line in state.pending.lines.values()
    ]
    firsts = {need.workloads[0].id: need.workloads[0] for need in found}
    order = {id_: (priority_of(w), -w.number) for id_, w in firsts.items()}
    return sorted(found, key=lambda need: order[need.workloads[0].id], reverse=True)


def may_rent(state: ClusterState, workload: Workload) -> bool:
    holds = state.table(AdmissionHold).values()
    if not holds:
        return True
    queues: list[str | None] = ["", workload.spec.queue]
    while declaration := state.declarations.get(f"queue/{queues[-1]}"):
        assert isinstance(declaration.spec, QueueSpec)
        queues.append(declaration.spec.parent)
    return not any(e.queue in queues and e.owner in ("", workload.owner) for e in holds)


def _missing_replicas(state: ClusterState, ahead_ns: int) -> Iterator[list[Workload]]:
    (growth := state.growth).forget_ended()
    for service in (state.workloads[id_] for id_ in state.services):
        present = sum(
            STAGE_RESOURCES[replica.stage].planned.compute and state.node_infos[replica.node].open
            for replica in state.members(service.id)
        )
        if not service.not_before_ns:
            yield [service] * (growth.replicas(service, ahead_ns) - present)
