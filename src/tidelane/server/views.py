"""Records as users see them."""

from dataclasses import replace

from tidelane.core.queries import ClusterState, GpuStatus, gpu_statuses, ready_replicas, status_of
from tidelane.model.changes import TimelineEvent
from tidelane.model.hosting import VIRTUAL_MACHINE_LABEL
from tidelane.model.records import Workload
from tidelane.model.reports import PROGRAM
from tidelane.model.states import STAGE_RESOURCES, ClosedBy, Stage
from tidelane.model.units import MILLISECOND, NEVER, SECOND
from tidelane.model.views import (
    AllocationView,
    EventView,
    GpuView,
    NodeView,
    WorkloadDetail,
    WorkloadView,
)
from tidelane.server.context import Context
from tidelane.server.links.gateways import is_routed, prefix_of
from tidelane.server.node_status import node_status

MAX_TIMELINE = 200


def workload_view(server: Context, workload: Workload) -> WorkloadView:
    state = server.state
    condition, reason = status_of(state, workload)
    placed = [m for m in state.members(workload.id) if m.stage is not Stage.NOMINATED]
    gpus: dict[str, list[int]] = {}
    for member in placed:
        gpus[member.node] = sorted({*gpus.get(member.node, ()), *member.devices})
    loads = [state.loads[member.id] for member in placed if member.id in state.loads]
    pauses = sum(load.pauses for load in loads)
    stopping_ms = sum(load.stopping_ns for load in loads) / MILLISECOND
    serves = is_routed(workload) and server.gateways.url
    return WorkloadView(
        id=workload.id,
        name=workload.name,
        owner=workload.owner,
        type=workload.spec.type,
        queue=workload.spec.queue,
        state=condition,
        reason=reason,
        gpus=gpus,
        exit_code=workload.exit_code,
        priority=workload.spec.priority,
        restarts=workload.attempt,
        emulated=any(state.nodes[node].hardware.emulated for node in gpus),
        submitted_at=workload.submitted_ns / SECOND,
        started_at=_seconds(min((m.started_ns for m in placed), default=workload.started_ns)),
        finished_at=_seconds(workload.finished_ns),
        array=workload.array or None,
        url=f"{server.gateways.url}{prefix_of(workload)}" if serves else None,
        ready=len(ready_replicas(state, workload.id)) if workload.is_service else None,
        pauses=pauses,
        paused_seconds=sum(load.paused_ns for load in loads) / SECOND,
        pause_latency_ms=stopping_ms / pauses if pauses else None,
        hold="admin" if workload.admin_hold else "owner" if workload.on_hold else None,
        begin_at=_seconds(workload.begin_ns or None),
        virtual_machine=VIRTUAL_MACHINE_LABEL in workload.spec.labels,
    )


def workload_detail(server: Context, workload: Workload, with_spec: bool) -> WorkloadDetail:
    view = workload_view(server, workload)
    if with_spec and (run := workload.spec.run) and not isinstance(run, str):
        view = replace(view, reason=view.reason.replace(f"{PROGRAM}:", f"{run[0]}:"))
    return WorkloadDetail(
        **vars(view),
        spec=workload.spec.written() if with_spec else {},
        allocations=[
            AllocationView(m.id, m.node, m.rank, list(m.devices), m.stage, m.cause, m.member)
            for m in server.state.members(workload.id)
        ],
        events=timeline_of(server, workload),
        sweep_values=workload.sweep_values if with_spec else {},
    )


def timeline_of(server: Context, workload: Workload, limit: int = MAX_TIMELINE) -> list[EventView]:
    return [_event_view(event) for event in server.archive.timeline(workload.id, limit)]


def node_view(state: ClusterState, name: str) -> NodeView:
    info = state.node_infos[name]
    node, hardware = info.node, info.node.hardware
    condition, reason = node_status(node)
    has_deadline = node.drained_ns < node.drain_by_ns < NEVER
    return NodeView(
        name=name,
        state=condition,
        reason=reason,
        emulated=hardware.emulated,
        pool=node.pool,
        gpus=[_gpu_view(state, name, *gpu) for gpu in enumerate(gpu_statuses(state, info))],
        cpu=hardware.cpu_milli / 1000,
        cpu_booked=(hardware.cpu_milli - info.now.cpu_milli) / 1000,
        memory_mib=hardware.memory_mib,
        memory_booked_mib=hardware.memory_mib - info.now.memory_mib,
        labels=dict(hardware.labels),
        resources=dict(hardware.resources),
        drained=node.closed_by is ClosedBy.DRAIN,
        drain_deadline_at=_seconds(node.drain_by_ns) if has_deadline else None,
        reservations=[each.id for each in state.advance_reservations.on_node.get(name, ())],
    )


def _gpu_view(state: ClusterState, node: str, index: int, status: GpuStatus) -> GpuView:
    info = state.node_infos[node]
    device = info.node.hardware.devices[index]
    holders = [
        a
        for a in info.allocations.values()
        if index in a.devices and STAGE_RESOURCES[a.stage].now.gpu_memory
    ]
    workloads = [state.workloads[holder.workload] for holder in holders]
    uses = {"serving" if workload.is_service else "training" for workload in workloads}
    loads = state.device_loads.get(node, ())
    return GpuView(
        index=index,
        model=device.model,
        memory_mib=device.memory_mib,
        booked_mib=sum(holder.shape.share_of(device.memory_mib)[1] for holder in holders),
        foreign_mib=device.foreign_mib,
        state="faulty"
        if device.fault
        else "withheld"
        if device.withheld
        else "shared"
        if len(uses) > 1
        else min(uses, default="idle"),
        workloads=[workload.name for workload in workloads],
        utilization=loads[index].busy_milli / 1000 if index < len(loads) else None,
        fault=device.fault,
        withheld=device.withheld,
        uuid=device.uuid,
        activity=status.activity,
        reason=status.reason,
    )


def _event_view(event: TimelineEvent) -> EventView:
    gpus = {node: list(devices) for node, devices in event.gpus.items()}
    return EventView(
        event.time_ns / SECOND,
        event.event,
        event.name,
        gpus,
        event.reason,
        event.took_ns / SECOND,
    )


def _seconds(ns: int | None) -> float | None:
    return None if ns is None else ns / SECOND
