"""The records, with the indexes that every part of the core reads."""

from collections import Counter
from collections.abc import Iterable
from itertools import permutations
from operator import attrgetter, gt
from typing import TYPE_CHECKING, Any

from tidelane.core.state.capacity import ClusterCapacity
from tidelane.core.state.grouping import Grouping
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pending import PendingQueue, Priority, priority_of
from tidelane.core.state.store import StateStore
from tidelane.model.records import Allocation, Node, Record, Workload
from tidelane.model.reports import DeviceLoad, Load
from tidelane.model.states import NOMINATED, STAGE_RESOURCES, SUSPENDED, Stage
from tidelane.model.units import NEVER

if TYPE_CHECKING:
    from tidelane.core.explain.pending_reasons import PendingReasons
    from tidelane.core.placement.feasibility import Feasibility
    from tidelane.core.placement.index import NodeIndexes
    from tidelane.core.placement.request_mix import RequestMix
    from tidelane.core.preemption.victim_index import VictimIndex
    from tidelane.core.provisioning.autoscaler import Pace
    from tidelane.core.provisioning.growth import Growth
    from tidelane.core.scheduling.descheduler import Strain
    from tidelane.core.scheduling.migration import Migrations
    from tidelane.core.scheduling.quota_reservations import Earmarks
    from tidelane.core.scheduling.reservations import Fronts
    from tidelane.core.scheduling.suspended import SuspendedJobs
    from tidelane.core.services.demand import DemandTracker
    from tidelane.core.services.leftover_memory import Crowding
    from tidelane.core.services.replica_index import ReplicaIndexes
    from tidelane.core.services.spread import Domains
    from tidelane.core.services.targets import Targets
    from tidelane.core.state.offload_times import OffloadTimes
    from tidelane.core.state.pools import Pools
    from tidelane.core.state.queues import QueueTree

_RANK = attrgetter("rank")

CYCLE_ALARM = "round: "
"""An alarm whose purpose starts with this has the waiting jobs looked at again."""
_RELEASES = frozenset(
    (a, b)
    for a, b in permutations(Stage, 2)
    if any(
        map(
            gt,
            STAGE_RESOURCES[a].now + STAGE_RESOURCES[a].planned,
            STAGE_RESOURCES[b].now + STAGE_RESOURCES[b].planned,
        )
    )
)
"""Changes of stage that give something up."""


class ClusterState(StateStore):
    # The engine builds these, in this order.
    queues: "QueueTree"
    pools: "Pools"
    offload_times: "OffloadTimes"
    demand: "DemandTracker"
    request_mix: "RequestMix"
    node_indexes: "NodeIndexes"
    feasibility: "Feasibility"
    victim_index: "VictimIndex"
    fronts: "Fronts"
    earmarks: "Earmarks"
    migrations: "Migrations"
    suspended_jobs: "SuspendedJobs"
    strain: "Strain"
    replica_indexes: "ReplicaIndexes"
    domains: "Domains"
    targets: "Targets"
    crowding: "Crowding"
    growth: "Growth"
    pace: "Pace"
    pending_reasons: "PendingReasons"

    def __init__(self, records: Iterable[Record] = ()) -> None:
        super().__init__()
        self.node_infos: dict[str, NodeInfo] = {}
        self.services: dict[str, None] = {}
        self.pending = PendingQueue()
        self.by_name: Grouping[tuple[str, str]] = Grouping()
        self.arrays: Grouping[str] = Grouping()
        self.dependents: Grouping[str] = Grouping()
        self.nominated: Grouping[str] = Grouping()
        """Allocations that have been promised room, by workload."""
        self.suspended: Grouping[str] = Grouping()
        """Paused and offloaded allocations, by workload."""
        self.secured: set[str] = set()
        """Jobs for which others were displaced in this step. Until it ends they are no victims."""
        self._members: dict[str, dict[str, Allocation]] = {}
        self.last_number = 0
        self.capacity = ClusterCapacity()
        self.node_changes = 0
        self.faulty: dict[str, None] = {}
        """Nodes with a failing device."""
        self.in_transit: dict[str, NodeInfo] = {}
        """Nodes whose free room is about to change."""
        self.elastic: dict[str, None] = {}
        """Placed jobs whose size is a range."""
        self.time_limited = self.can_offload = 0
        """How many allocations have a time limit running, and how many are able to offload."""
        self.last_suspended_ns = 0
        self._priorities: Counter[Priority] = Counter()
        self._priority_of: dict[str, Priority] = {}
        self.change_logs: dict[object, dict[str, None]] = {}
        """For each reader, the nodes whose room has changed since it last emptied its log."""

        # Measurements and what is learned from them are not journaled; they come again.
        self.loads: dict[str, Load] = {}
        self.device_loads: dict[str, tuple[DeviceLoad, ...]] = {}
        self.obstacles: dict[str, str] = {}
        """Why a service has fewer replicas than it wants."""
        for record in sorted(records, key=lambda r: (isinstance(r, Allocation), r.id)):
            self._swap(None, record)

    def members(self, workload: str) -> list[Allocation]:
        """A workload's allocations, by rank."""
        members = self._members.get(workload)
        if not members:
            return []
        return sorted(members.values(), key=_RANK) if len(members) > 1 else [*members.values()]

    def is_placed(self, workload: str) -> bool:
        return workload in self._members

    @property
    def lowest_priority(self) -> Priority | None:
        """Of the placed workloads that may be preempted."""
        return min(self._priorities, default=None)

    def pop_alarms(self) -> list[str]:
        rung = super().pop_alarms()
        for purpose in rung:
            self.needs_scheduling |= purpose.startswith(CYCLE_ALARM)
        return rung

    def node_changed(self, info: NodeInfo) -> None:
        name = info.node.id
        for log in self.change_logs.values():
            log[name] = None
        if info.now is info.planned:
            self.in_transit.pop(name, None)
        else:
            self.in_transit[name] = info

    def _index(self, before: Any, after: Any) -> None:
        record = after or before
        kind = type(record)
        if kind is Allocation:
            self._index_allocation(record, before, after)
        elif kind is Workload:
            self._index_workload(before, after)
        elif kind is Node:
            self._index_node(before, after)
        else:
            self.needs_scheduling = True

    def _index_node(self, before: Node | None, after: Node | None) -> None:
        self.node_changes += 1
        self.needs_scheduling = True
        if before:
            self.capacity.count(before, -1)
            self.faulty.pop(before.id, None)
            info = self.node_infos[before.id]
            if after:
                info.describe(after)
            else:
                del self.node_infos[before.id]
        elif after:
            info = self.node_infos[after.id] = NodeInfo(after)
        if after:
            self.capacity.count(after, 1)
            if any(device.fault for device in after.hardware.devices):
                self.faulty[after.id] = None
        self.node_changed(info)

    def _index_workload(self, before: Workload | None, after: Workload | None) -> None:
        if before:
            self.needs_scheduling |= self.pending.discard(before)
            for dependency in before.waits_for:
                self.dependents.discard(dependency.workload, before.id)
            if not after:
                self.by_name.discard((before.owner, before.spec.name), before.id)
                self.arrays.discard(before.array, before.id)
                self.services.pop(before.id, None)
        if after:
            if not before:
                self.by_name.add((after.owner, after.spec.name), after.id)
                if after.array:
                    self.arrays.add(after.array, after.id)
                self.last_number = max(self.last_number, after.number)
            for dependency in after.waits_for:
                self.dependents.add(dependency.workload, after.id)
            if after.is_service and after.outcome is None:
                self.services[after.id] = None
            else:
                self.services.pop(after.id, None)
            if after.id in self._members:
                self._rank(after)
                if before and before.held != after.held:
                    self.needs_scheduling = True
                    for member in self._members[after.id].values():
                        self.node_changed(self.node_infos[member.node])
            self._update_pending(after)

    def _index_allocation(
        self, record: Allocation, before: Allocation | None, after: Allocation | None
    ) -> None:
        info = self.node_infos[record.node]
        if info.swap(before, after):
            self.node_changed(info)
            self.needs_scheduling = self.needs_scheduling or (
                before is not None and self._frees(before, after)
            )
        elif after and after.stage is Stage.RUNNING:
            self.needs_scheduling |= record.workload in self.elastic
        if before:
            self.time_limited -= before.ends_ns != NEVER
            self.can_offload -= before.can_offload
            if before.stage in NOMINATED:
                self.nominated.discard(record.workload, record.id)
            elif before.stage in SUSPENDED:
                self.suspended.discard(record.workload, record.id)
        if after:
            self.time_limited += after.ends_ns != NEVER
            self.can_offload += after.can_offload
            if after.stage in NOMINATED:
                self.nominated.add(record.workload, record.id)
            elif after.stage in SUSPENDED:
                self.suspended.add(record.workload, record.id)
                self.last_suspended_ns = max(self.last_suspended_ns, after.since_ns)
        members = self._members.setdefault(record.workload, {})
        if after:
            members[record.id] = after
        else:
            del members[record.id]
            if not members:
                del self._members[record.workload]
        if not (before and after) and len(members) == (after is not None):
            workload = self.workloads[record.workload]
            self._rank(workload)
            self._update_pending(workload)

    def _frees(self, before: Allocation, after: Allocation | None) -> bool:
        if after is None or not (before.stage is Stage.RESTORING and after.stage is Stage.RUNNING):
            return after is None or (before.stage, after.stage) in _RELEASES
        # A sleeper that has woken gives up only the host memory that it slept in.
        hungry = (request.shape.memory_mib for request in self.pending.lines)
        return before.workload in self.elastic or any(hungry)

    def _rank(self, workload: Workload) -> None:
        """Count a workload among the placed, or stop counting it."""
        if rank := self._priority_of.pop(workload.id, None):
            self._priorities[rank] -= 1
            if not self._priorities[rank]:
                del self._priorities[rank]
        if workload.id not in self._members:
            self.elastic.pop(workload.id, None)
            return
        if workload.spec.preemption != "never":
            rank = self._priority_of[workload.id] = priority_of(workload)
            self._priorities[rank] += 1
        if not workload.is_service and workload.job.nodes.min < workload.job.nodes.max:
            self.elastic[workload.id] = None

    def _update_pending(self, workload: Workload) -> None:
        excluded = workload.outcome or workload.held or workload.not_before_ns or workload.waits_for
        if excluded or workload.is_service or workload.id in self._members:
            self.pending.discard(workload)
        else:
            self.pending.add(workload)
