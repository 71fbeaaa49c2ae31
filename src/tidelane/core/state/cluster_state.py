"""The records, and the facts about them that more than one part of the core reads."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations
from operator import attrgetter, gt
from typing import NamedTuple

from tidelane.core.state.advance_reservations import AdvanceReservations
from tidelane.core.state.capacity import ClusterCapacity
from tidelane.core.state.data import DataCatalog
from tidelane.core.state.demand import DemandTracker
from tidelane.core.state.dependencies import Dependencies
from tidelane.core.state.error_rates import ErrorRates
from tidelane.core.state.grouping import Grouping
from tidelane.core.state.job_failures import JobFailures
from tidelane.core.state.node_groups import ChangeLog, NodeGroups
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.offload_times import OffloadTimes
from tidelane.core.state.pending import Outcome, PendingQueue, Priority, priority_of
from tidelane.core.state.pools import Pools
from tidelane.core.state.queues import QueueTree
from tidelane.core.state.store import StateStore
from tidelane.model.changes import Change, TimelineEvent
from tidelane.model.forecasts import Forecast
from tidelane.model.records import (
    Allocation,
    JobArray,
    Node,
    Record,
    Submitted,
    Workload,
    template_of,
)
from tidelane.model.reports import DeviceLoad, Load
from tidelane.model.states import NOMINATED, STAGE_RESOURCES, SUSPENDED, Stage
from tidelane.model.units import NEVER

_RANK = attrgetter("rank", "member")
_HELD = {stage: held.now + held.planned for stage, held in STAGE_RESOURCES.items()}
_RELEASES = frozenset((a, b) for a, b in permutations(Stage, 2) if any(map(gt, _HELD[a], _HELD[b])))
"""Changes of stage that give something up."""


def _load_order(record: Record) -> tuple[bool, str, int]:
    """An array comes just before its jobs, and allocations come after all workloads."""
    if isinstance(record, Workload) and record.array:
        return False, record.array, record.number
    return isinstance(record, Allocation), record.id, 0


class MissingReplicas(NamedTuple):
    replicas: int
    outcome: Outcome


@dataclass(slots=True)
class IdleClock:
    reported_ns: int
    idle_ns: int = 0
    warned: bool = False
    delivered: bool = False
    """Whether the warning has reached the job, or failed to. The job does not end before."""


class ClusterState(StateStore):
    """What one controller alone remembers is not here, but in that controller."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        super().__init__()
        # These follow from the records, and `put` and `drop` keep them true.
        self.node_infos: dict[str, NodeInfo] = {}
        self.capacity = ClusterCapacity()
        self.node_changes = 0
        """Counts changes to node records, for caches that last until the next."""
        self.change_logs: dict[object, ChangeLog] = {}
        """By reader."""
        self.faulty: dict[str, None] = {}
        """Nodes with a failing device."""
        self.in_transit: dict[str, NodeInfo] = {}
        """Nodes whose free resources are about to change."""
        self.services: dict[str, None] = {}
        """Those that have not been told to end."""
        self.pending = PendingQueue()
        self.by_name: Grouping[tuple[str, str]] = Grouping()
        """Arrays, and workloads that are in none, by owner and name. Oldest first."""
        self.dependencies = Dependencies(self)
        self._placed_by_array: Grouping[str] = Grouping()
        self.nominated: Grouping[str] = Grouping()
        """Allocations that wait for preempted work to leave their devices, by workload."""
        self.suspended: Grouping[str] = Grouping()
        """Paused and offloaded allocations, by workload."""
        self.elastic: dict[str, None] = {}
        """Placed jobs whose size is a range."""
        self.last_number = 0
        self.time_limited = 0
        """How many allocations have a time limit running."""
        self.last_suspended_ns = 0
        self._members: dict[str, dict[str, Allocation]] = {}
        self._priorities: Counter[Priority] = Counter()
        self._priority_of: dict[str, Priority] = {}
        self.watch(Node, self._index_node)
        self.watch(Workload, self._index_workload)
        self.watch(JobArray, self._index_name)
        self.watch(Allocation, self._index_allocation)
        self.load(sorted(records, key=_load_order))
        self.by_name.sort(key=self._number_of)
        self.queues = QueueTree(self, self.capacity)
        self.pools = Pools(self)
        self.advance_reservations = AdvanceReservations(self)
        self.data = DataCatalog(self)
        self.node_groups = NodeGroups(self.node_infos, self.change_logs)

        # These are reported, and not journaled: after a restart they are reported again.
        self.loads: dict[str, Load] = {}
        self.earlier_loads: dict[str, Load] = {}
        """Those of the heartbeat before."""
        self.device_loads: dict[str, tuple[DeviceLoad, ...]] = {}
        self.idle_clocks: dict[str, IdleClock] = {}
        """Of the jobs with an `idle_timeout`, by their first member."""
        self.offload_times = OffloadTimes(self)
        self.demand = DemandTracker(self)
        self.error_rates = ErrorRates()
        self.job_failures = JobFailures()
        self.forecasts: dict[str, Forecast] = {}
        """Those that the replica autoscaler has yet to take in."""
        self.arrived: dict[str, int] = {}
        """The order that a member has carried out, while the rest of its replica has not."""
        self.missing_replicas: dict[str, MissingReplicas] = {}
        """What the replica autoscaler could not get, by service."""

    def end_step(self) -> tuple[list[Change], list[TimelineEvent]]:
        """What it has decided. That can no longer be rolled back."""
        self.queues.refresh()
        self.pending.emptied.clear()
        decided, self.changes, self.timeline = (self.changes, self.timeline), [], []
        return decided

    def next_due_ns(self) -> int:
        return self.now if self.dependencies.backlog else super().next_due_ns()

    def members(self, workload: str) -> list[Allocation]:
        """All of a workload's allocations, by rank."""
        members = self._members.get(workload)
        if not members:
            return []
        return sorted(members.values(), key=_RANK) if len(members) > 1 else [*members.values()]

    def gang(self, allocation: Allocation) -> list[Allocation]:
        """What starts, yields and fails together with it: all of a job, or one replica."""
        if not self.workloads[allocation.workload].is_service:
            return self.members(allocation.workload)
        if allocation.size == 1:
            return [present] if (present := self.allocations.get(allocation.id)) else []
        return [each for each in self.members(allocation.workload) if each.rank == allocation.rank]

    def is_placed(self, workload: str) -> bool:
        return workload in self._members

    def placed_jobs(self, id_: str) -> list[Workload]:
        """The workload of that id if it is placed, or the placed jobs of the array of that id."""
        placed = [id_] if id_ in self._members else self._placed_by_array[id_]
        return [self.workloads[each] for each in placed]

    def is_unswept(self, job: Workload) -> bool:
        """Whether what was last asked of its array has yet to reach it."""
        array = self.arrays.get(job.array)
        return array is not None and array.is_unswept(job)

    def queue_if_ready(self, job: Workload) -> None:
        waits = job.held or job.not_before_ns or job.waits_for or job.throttled
        waits = waits or job.on_hold or job.admin_hold or bool(job.refusal)
        if not (job.outcome or waits or job.is_service or (job.array and self.is_unswept(job))):
            self.pending.add(job)

    @property
    def lowest_priority(self) -> Priority | None:
        """Of the placed workloads that may be preempted."""
        return min(self._priorities, default=None)

    def node_changed(self, info: NodeInfo) -> None:
        name = info.node.id
        for log in self.change_logs.values():
            log[name] = None
        if info.now is info.planned:
            self.in_transit.pop(name, None)
        else:
            self.in_transit[name] = info

    def _number_of(self, id_: str) -> int:
        return (self.workloads.get(id_) or self.arrays[id_].template).number

    def _index_node(self, before: Node | None, after: Node | None) -> None:
        self.node_changes += 1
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

    def _index_name(self, before: Submitted | None, after: Submitted | None) -> None:
        if before and not after:
            first = template_of(before)
            self.by_name.discard((first.owner, first.name), first.id)
        elif after and not before:
            first = template_of(after)
            self.by_name.add((first.owner, first.name), first.id)
            size = after.size if isinstance(after, JobArray) else 1
            self.last_number = max(self.last_number, first.number + size - 1)

    def _index_workload(self, before: Workload | None, after: Workload | None) -> None:
        if before:
            self.needs_scheduling |= self.pending.discard(before)
        if not after:
            assert before
            self._index_name(before, None)
            self.services.pop(before.id, None)
            return
        if not (before or after.array):
            self._index_name(None, after)
        if after.is_service:
            if after.outcome is None:
                self.services[after.id] = None
            else:
                self.services.pop(after.id, None)
        if after.id not in self._members:
            self.queue_if_ready(after)
        elif before:
            if before.spec is not after.spec:
                self._index_placed(after)
            if before.held != after.held:
                self.needs_scheduling = True
                for member in self._members[after.id].values():
                    self.node_changed(self.node_infos[member.node])

    def _index_allocation(self, before: Allocation | None, after: Allocation | None) -> None:
        record = after or before
        assert record
        info, owner = self.node_infos[record.node], record.workload
        if info.swap(before, after):
            self.node_changed(info)
            if before and not self.needs_scheduling:
                self.needs_scheduling = self._frees(before, after)
        elif after and after.stage is Stage.RUNNING and owner in self.elastic:
            self.needs_scheduling = True
        if before:
            self.time_limited -= before.ends_ns != NEVER
            if before.stage in NOMINATED:
                self.nominated.discard(owner, record.id)
            elif before.stage in SUSPENDED:
                self.suspended.discard(owner, record.id)
        if after:
            self.time_limited += after.ends_ns != NEVER
            if after.stage in NOMINATED:
                self.nominated.add(owner, record.id)
            elif after.stage in SUSPENDED:
                self.suspended.add(owner, record.id)
                self.last_suspended_ns = max(self.last_suspended_ns, after.since_ns)
            if members := self._members.get(owner):
                members[record.id] = after
            else:
                self._members[owner] = {record.id: after}
                self.pending.discard(self.workloads[owner])
                self._index_placed(self.workloads[owner])
        else:
            del self._members[owner][record.id]
            if not self._members[owner]:
                del self._members[owner]
                self._index_placed(self.workloads[owner])
                self.queue_if_ready(self.workloads[owner])

    def _frees(self, before: Allocation, after: Allocation | None) -> bool:
        if after is None or not (before.stage is Stage.RESTORING and after.stage is Stage.RUNNING):
            return after is None or (before.stage, after.stage) in _RELEASES
        # What has been restored gives up only the host memory that it was offloaded to.
        wants_memory = (key.shape.memory_mib for key in self.pending.classes)
        return before.workload in self.elastic or any(wants_memory)

    def _index_placed(self, workload: Workload) -> None:
        if workload.array:
            self._placed_by_array.set(workload.array, workload.id, workload.id in self._members)
        if priority := self._priority_of.pop(workload.id, None):
            self._priorities[priority] -= 1
            if not self._priorities[priority]:
                del self._priorities[priority]
        if workload.id not in self._members:
            self.elastic.pop(workload.id, None)
            return
        spec = workload.spec
        if spec.preemption != "never":
            priority = self._priority_of[workload.id] = priority_of(workload)
            self._priorities[priority] += 1
        if spec.nodes.min < spec.nodes.max:
            self.elastic[workload.id] = None
