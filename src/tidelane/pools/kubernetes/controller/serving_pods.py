"""Which of a controller's serving pods have to be awake.

Each pod is a service of one replica. Its Service spreads requests evenly, which would keep them
all slightly busy. So their requests are added up, and count as the demand of as few as will do.
"""

from collections import defaultdict
from typing import NamedTuple

from tidelane.model.changes import Decision
from tidelane.model.events import DemandSeen
from tidelane.model.hosting import own_port
from tidelane.model.protocol import Calls, Intercepted, Peers
from tidelane.model.records import Allocation, Workload
from tidelane.model.reports import Demand
from tidelane.model.states import Stage
from tidelane.pools.hosting import SchedulerHandle
from tidelane.pools.kubernetes import label_keys
from tidelane.pools.kubernetes.annotations import adopted_uids
from tidelane.pools.kubernetes.controller.cache import ClusterCache

_SOONEST_TO_SERVE = (
    Stage.RUNNING,
    Stage.RESTORING,
    Stage.RESTORE_PENDING,
    Stage.OFFLOADED,
    Stage.OFFLOADING,
)


class _Member(NamedTuple):
    service: Workload
    replica: Allocation
    calls: Calls

    def turn(self) -> tuple[object, ...]:
        """Those that cannot sleep come first, since they are awake whatever the demand."""
        stage = _SOONEST_TO_SERVE.index(self.replica.stage)
        return not self.calls.needed, stage, self.replica.can_offload, self.service.number


class ServingPods:
    def __init__(self, cache: ClusterCache, scheduler: SchedulerHandle) -> None:
        self._cache, self._scheduler = cache, scheduler
        self._groups: dict[str, dict[str, Calls]] = defaultdict(dict)
        """The latest word of each service, by the group of pods that are alike."""
        self._told: dict[str, tuple[Demand, ...]] = {}

    def intercepted(self, node: str, message: Intercepted) -> Peers:
        state, groups = self._scheduler.state, dict[str, str]()
        for calls in message.calls:
            replica = state.allocations.get(calls.allocation)
            if replica and replica.node == node and replica.workload in state.services:
                service = state.workloads[replica.workload]
                if not service.outcome:
                    self._groups[_group_of(service)][service.id] = calls
                groups[replica.id] = _group_of(service)
        awake = {group: self._share_out(group) for group in set(groups.values())}
        return Peers(
            {
                id_: tuple(url for peer, url in awake[group].items() if peer != id_)
                for id_, group in groups.items()
            }
        )

    def committed(self, decision: Decision) -> None:
        for change in decision.changes if self._groups else ():
            if isinstance(service := change.record, Workload) and service.outcome:
                group = _group_of(service)
                if self._groups.get(group, {}).pop(service.id, None):
                    self._share_out(group)

    def _share_out(self, group: str) -> dict[str, str]:
        """Returns the URLs of its pods that are awake, by their allocation."""
        members = sorted(self._members(group), key=_Member.turn)
        left, demands = sum(member.calls.peak for member in members), []
        place = 0
        for service, _, calls in members:
            is_kept = calls.needed or place < int(service.spec.labels.get(label_keys.MIN_AWAKE, 1))
            share = min(left, service.service.concurrency)
            if service.id not in self._scheduler.state.missing_replicas:  # Or it cannot wake.
                left, place = left - share, place + 1
            demands.append(Demand(service.id, max(share, int(is_kept)), share))
        if tuple(demands) != self._told.get(group, ()):
            self._told[group] = tuple(demands)
            self._scheduler.post(DemandSeen(f"pods {group}", tuple(demands)))
        if not self._groups.get(group):
            self._groups.pop(group, None)
            self._told.pop(group, None)
        awake = (member for member in members if member.replica.stage is Stage.RUNNING)
        return {member.replica.id: url for member in awake if (url := self._url_of(member.service))}

    def _members(self, group: str) -> list[_Member]:
        state = self._scheduler.state
        return [
            _Member(state.workloads[id_], replica, calls)
            for id_, calls in self._groups.get(group, {}).items()
            if (replica := state.allocations.get(calls.allocation))
            and replica.stage in _SOONEST_TO_SERVE
            and not state.nodes[replica.node].silent
        ]

    def _url_of(self, service: Workload) -> str:
        """Of its first pod, which in a gang is the leader, while that is Ready."""
        uids = adopted_uids(service.owner, service.spec.labels, self._cache.pool)
        pod = self._cache.pods.by_uid.get(uids[0]) if uids else None
        if not (pod and pod.ready and (address := pod.status.pod_ip)) or pod.terminating:
            return ""
        return f"http://{f'[{address}]' if ':' in address else address}:{own_port(service.spec)}"


def _group_of(service: Workload) -> str:
    return f"{service.owner} {service.spec.labels.get(label_keys.CONTROLLER, service.id)}"
