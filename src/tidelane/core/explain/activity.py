"""What each GPU is doing, in the one word that pages, commands, search and metrics share.

A request pauses a job for milliseconds, so the words go by the whole of a node's last heartbeat.
"""

from enum import StrEnum
from typing import NamedTuple

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.model.hardware import Device
from tidelane.model.protocol import HEARTBEAT_S
from tidelane.model.records import Allocation, Node
from tidelane.model.reports import BUSY_GPU_MILLI
from tidelane.model.states import LEAVING, STAGE_RESOURCES, ClosedBy, Stage
from tidelane.model.units import SECOND

_HALF_A_HEARTBEAT_NS = HEARTBEAT_S * SECOND / 2


class Activity(StrEnum):
    SERVING = "serving"
    """A replica has had a request in flight."""
    TRAINING = "training"
    SHARED = "shared"
    """A job has the time between a replica's requests."""
    HELD = "held"
    """Booked, but not working."""
    IDLE = "idle"
    """Nobody has its time, though paused jobs and sleeping replicas may have memory on it."""
    DOWN = "down"
    WITHHELD = "withheld"
    """Not Tidelane's to use, and so not counted in its fleet."""


class GpuStatus(NamedTuple):
    activity: Activity
    reason: str = ""


_IDLE, _TRAINING = GpuStatus(Activity.IDLE), GpuStatus(Activity.TRAINING)
_SERVING, _SHARED = GpuStatus(Activity.SERVING), GpuStatus(Activity.SHARED)
_SILENT = GpuStatus(Activity.DOWN, "its node is not responding")
_STAGE_WORDS = {
    Stage.STARTING: "is starting",
    Stage.RESTORING: "is being restored",
    Stage.USER_PAUSED: "is paused by its owner",
    Stage.PAUSING: "is being paused",
    Stage.OFFLOADING: "is being offloaded",
} | dict.fromkeys(LEAVING, "is stopping")


def gpu_statuses(state: ClusterState, info: NodeInfo) -> list[GpuStatus]:
    """One for each of the node's GPUs."""
    node, devices = info.node, info.node.hardware.devices
    if node.silent:
        return [_SILENT] * len(devices)
    statuses = [_unbooked(node, device) for device in devices]
    for index, holders in _holders_of_time(info).items():
        statuses[index] = _booked(state, holders)
    return statuses


def is_paused_by_requests(state: ClusterState, member: Allocation) -> bool:
    """Whether its node kept this job stopped for most of the last heartbeat."""
    if member.stage is not Stage.RUNNING or (load := state.loads.get(member.id)) is None:
        return False
    earlier = state.earlier_loads.get(member.id, load)
    throughout = load.paused and load.pauses == earlier.pauses
    return throughout or load.paused_ns - earlier.paused_ns > _HALF_A_HEARTBEAT_NS


def _is_answering(state: ClusterState, replica: Allocation) -> bool:
    if (load := state.loads.get(replica.id)) is None:
        return False
    if load.busy_ns:
        return load.busy_ns > state.earlier_loads.get(replica.id, load).busy_ns
    return (load.gpu_milli or 0) >= BUSY_GPU_MILLI  # Its requests may come by a route of its own.


def _holders_of_time(info: NodeInfo) -> dict[int, list[Allocation]]:
    holders: dict[int, list[Allocation]] = {}
    for allocation in info.allocations.values():
        if STAGE_RESOURCES[allocation.stage].now.compute:
            for index in allocation.devices:
                holders.setdefault(index, []).append(allocation)
    return holders


def _unbooked(node: Node, device: Device) -> GpuStatus:
    if node.closed_by is ClosedBy.NOT_BORROWED:
        return GpuStatus(Activity.WITHHELD, node.closed)
    if device.fault:
        return GpuStatus(Activity.DOWN, device.fault)
    if device.withheld:
        return GpuStatus(Activity.WITHHELD, device.withheld)
    return GpuStatus(Activity.DOWN, node.closed) if node.closed else _IDLE


def _booked(state: ClusterState, holders: list[Allocation]) -> GpuStatus:
    running = [holder for holder in holders if holder.stage is Stage.RUNNING]
    replicas = [holder for holder in running if holder.workload in state.services]
    jobs = [holder for holder in running if holder.workload not in state.services]
    if replicas and jobs:
        return _SHARED
    if any(_is_answering(state, replica) for replica in replicas):
        return _SERVING
    if not all(is_paused_by_requests(state, job) for job in jobs):
        return _TRAINING
    if replicas:
        holder, words = replicas[0], "has no request"
    elif jobs:
        holder, words = jobs[0], "is paused by requests to another of its GPUs"
    else:
        holder, words = holders[0], _STAGE_WORDS[holders[0].stage]
    return GpuStatus(Activity.HELD, f"{state.workloads[holder.workload].name} {words}")
