"""The rules that always hold, checked from the records alone and not through the core's indexes.

Tests and the fault campaign call this after every step.
"""

from collections import Counter
from collections.abc import Hashable
from itertools import groupby

from tidelane.core.explain.status import status_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.resources import all_free, counts_as
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Sharing
from tidelane.model.specs.queue import ANY_MODEL, CPU, MEMORY, QueueSpec
from tidelane.model.states import (
    LEAVING,
    STAGE_RESOURCES,
    STUCK_WITH,
    SUSPENDED,
    Stage,
    WorkloadState,
)
from tidelane.model.units import NEVER, WHOLE_GPU

_AT_REST = SUSPENDED | {Stage.RUNNING, Stage.USER_PAUSED, *STUCK_WITH.values()}


def check_invariants(state: ClusterState) -> None:
    """Raises `AssertionError` with the rule that is broken."""
    _nothing_is_handed_out_twice(state)
    for allocation in state.allocations.values():
        waits = allocation.stage not in _AT_REST
        assert not waits or allocation.deadline_ns != NEVER, f"{allocation.id} has no time-out"
    for workload in state.workloads.values():
        if workload.is_service:
            _each_replica_is_whole(state, workload)
        else:
            _a_job_runs_once_and_starts_whole(state, workload)
        condition, reason = status_of(state, workload)
        assert reason or condition != WorkloadState.PENDING, f"{workload.name} gives no reason"
        assert all(state.submitted(d.workload) for d in workload.waits_for), (
            f"{workload.name} waits for what is forgotten"
        )


def check_limits(state: ClusterState) -> None:
    """Apart from the others, because lowering a limit stops no work that is running."""
    queues = {queue.name: queue for queue in state.declared(QueueSpec)}
    held: Counter[tuple[str, str]] = Counter()
    for a in state.allocations.values():
        queue = queues.get(state.workloads[a.workload].spec.queue)
        devices = [state.nodes[a.node].hardware.devices[index] for index in a.devices]
        of_host = {name.upper(): count * 1000 for name, count in a.shape.resources}
        of_host |= {CPU: a.shape.cpu_milli, MEMORY: a.shape.memory_mib * 1000}
        while queue and STAGE_RESOURCES[a.stage].now.compute:
            for key, limit in queue.limit.items():
                held[queue.name, key] += of_host.get(key) or sum(
                    a.shape.share_of(device.memory_mib)[0]
                    for device in devices
                    if key == ANY_MODEL or counts_as(key, device.model)
                )
                assert held[queue.name, key] <= limit, f"{queue.name} is above its limit of {key}"
            queue = queues.get(queue.parent or "")


def _nothing_is_handed_out_twice(state: ClusterState) -> None:
    used: Counter[Hashable] = Counter()
    colocated: dict[tuple[str, int], bool] = {}

    def use(a: Allocation, what: Hashable, amount: int, capacity: int) -> None:
        used[a.node, what] += amount
        assert not amount or used[a.node, what] <= capacity, f"{a.node} is overbooked in {what}"

    for a in state.allocations.values():
        hardware, hold = state.nodes[a.node].hardware, STAGE_RESOURCES[a.stage].now
        for index in a.devices:
            card_mib = hardware.devices[index].memory_mib
            milli, mib = a.shape.exclusive_milli(card_mib), a.shape.share_of(card_mib)[1]
            use(a, (index, "memory"), mib * hold.gpu_memory, card_mib)
            for plane in (Sharing.YIELDS, Sharing.BURSTS):
                if a.shape.sharing in (plane, Sharing.SOLE):
                    use(a, (index, plane), milli * hold.compute, WHOLE_GPU)
            if hold.compute and a.shape.sharing is not Sharing.YIELDS:
                first = colocated.setdefault((a.node, index), a.shape.colocated)
                assert first == a.shape.colocated, f"{a.node} has other work on a shared card"
        use(a, "cpu", a.shape.cpu_milli * hold.host, hardware.cpu_milli)
        use(a, "memory", a.shape.memory_mib * hold.host, hardware.memory_mib)
        for name, count in a.shape.resources:
            offered = dict(all_free(hardware).resources).get(name, 0)
            use(a, ("resource", name), count * hold.host, offered)


def _each_replica_is_whole(state: ClusterState, service: Workload) -> None:
    for rank, each in groupby(state.members(service.id), key=lambda member: member.rank):
        gang = list(each)
        staying = [member for member in gang if member.stage not in LEAVING]
        assert len(staying) in (0, gang[0].size), f"{service.name}/{rank} runs in part"
        assert len({member.node for member in gang}) == len(gang), f"{service.name}/{rank} overlaps"


def _a_job_runs_once_and_starts_whole(state: ClusterState, job: Workload) -> None:
    members, min_nodes = state.members(job.id), job.job.nodes.min
    ranks, nodes = {m.rank for m in members}, {m.node for m in members}
    assert len(ranks) == len(nodes) == len(members), f"{job.name} runs twice"
    assert all(member.size >= min_nodes for member in members), f"{job.name} started in part"
    if nominated := sum(member.stage is Stage.NOMINATED for member in members):
        started = len(members) - nominated
        assert started >= min_nodes or not started, f"{job.name} started in part"
