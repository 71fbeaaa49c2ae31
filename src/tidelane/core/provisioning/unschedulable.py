"""Work that fits on no node, and whether a node may be rented for it."""

from typing import NamedTuple

from tidelane.core.provisioning.growth import Growth
from tidelane.core.quota.limits import admission_hold_on
from tidelane.core.scheduling.order import JobOrder
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.pending import priority_of
from tidelane.model.records import Workload
from tidelane.model.states import STAGE_RESOURCES
from tidelane.model.units import NEVER

MAX_PER_CLASS = 4096


class Need(NamedTuple):
    """Equal requests in their order. When one does not fit, neither do the rest."""

    workloads: list[Workload]
    """A service is listed once for each replica."""


def needs(state: ClusterState, growth: Growth, ahead_ns: int) -> list[Need]:
    """Services by priority, and then jobs in the scheduler's own order."""
    growth.forget_ended()
    services = [state.workloads[id_] for id_ in state.services]
    services.sort(key=lambda service: (priority_of(service), -service.number), reverse=True)
    found = [Need([each] * _missing_replicas(state, growth, each, ahead_ns)) for each in services]
    classes = {alike.head.id: alike for alike in state.pending.classes.values()}
    order = JobOrder(state, (alike.head for alike in classes.values()))
    for turn in order:
        found += _by_time_limit(classes[turn.job.id].jobs[:MAX_PER_CLASS])
    return [need for need in found if need.workloads]


def may_rent(state: ClusterState, workload: Workload) -> bool:
    return not (admission_hold_on(state, workload, "renting") or admission_hold_on(state, workload))


def _by_time_limit(jobs: list[Workload]) -> list[Need]:
    """A job that is shorter than all before it may fit on a node that they would outlast."""
    if not jobs[0].time_limit_ns:
        return [Need(jobs)]
    found, shortest_ns = list[Need](), NEVER
    for job in jobs:
        if not found or (job.time_limit_ns or NEVER) < shortest_ns:
            found.append(Need([]))
            shortest_ns = job.time_limit_ns or NEVER
        found[-1].workloads.append(job)
    return found


def _missing_replicas(state: ClusterState, growth: Growth, service: Workload, ahead_ns: int) -> int:
    if service.not_before_ns:
        return 0
    present = sum(
        all(state.node_infos[member.node].open for member in state.gang(replica))
        for replica in state.members(service.id)
        if not replica.member and STAGE_RESOURCES[replica.stage].planned.compute
    )
    return growth.replicas(service, ahead_ns) - present
