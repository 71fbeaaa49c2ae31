"""The live cluster as a scenario for the simulator."""

import time
from datetime import UTC, datetime
from typing import Any

import numpy as np

from tidelane.core.queries import scaling_of
from tidelane.forecast.forecaster import PER_DAY, STEP_NS
from tidelane.model.forecasts import Snapshot
from tidelane.model.records import Node, Workload
from tidelane.model.specs.queue import QueueSpec
from tidelane.model.units import (
    DAY,
    HOUR,
    NEVER,
    SECOND,
    format_duration,
    format_milli,
    format_size,
)
from tidelane.server.context import Context

WARM_UP_NS = HOUR
"""Time for the replicas and jobs to start before the recorded demand begins."""
_SCHEDULED_BY = {
    *("type", "gpu", "gpu_memory", "cpu", "memory", "resources", "selector", "queue", "priority"),
    *("tier", "preemption", "offload", "grace", "nodes", "within", "prefer_within", "max_duration"),
    *("replicas", "concurrency", "idle_timeout", "max_unserved", "max_wait", "spread", "deadline"),
    *("start_timeout", "queue_timeout", "schedule", "node_list", "exclude_nodes"),
}


def snapshot_of(server: Context) -> Snapshot:
    state, first_slot = server.state, time.time_ns() // STEP_NS + 1 - PER_DAY
    specs = [_node(info.node) for _, info in sorted(state.node_infos.items()) if info.open]
    specs += [queue.written() for queue in state.declared(QueueSpec)]
    traffic: dict[str, list[tuple[float, float]]] = {}
    names: set[str] = set()
    for workload in sorted(state.workloads.values(), key=lambda w: w.number):
        if workload.outcome or workload.held or workload.on_hold or workload.admin_hold:
            continue
        name = f"{workload.name[:100]}-{workload.id}" if workload.name in names else workload.name
        names.add(name)
        spec = {k: v for k, v in workload.spec.written().items() if k in _SCHEDULED_BY}
        if workload.is_service:
            traffic[f"{workload.id}.csv"] = _last_day(server, workload, first_slot)
            start_ns = scaling_of(server.cluster.engine, workload).start_ns
            facts = {"traffic": f"{workload.id}.csv", "start": format_duration(start_ns)}
        else:
            facts = _job_facts(server, workload)
            if (wait_ns := workload.begin_ns - state.now) > 0:
                spec["begin"] = format_duration(wait_ns // SECOND * SECOND)
        specs.append({"type": spec["type"], "name": name, **spec, "simulate": facts})
    last_s = max((points[-1][0] for points in traffic.values()), default=WARM_UP_NS / SECOND)
    until, warm_up = format_duration(int(last_s * SECOND) + HOUR), format_duration(WARM_UP_NS)
    begins = datetime.fromtimestamp((first_slot * STEP_NS - WARM_UP_NS) // SECOND, UTC).isoformat()
    settings = {"type": "simulation", "begins": begins, "until": until, "warm_up": warm_up}
    return Snapshot([*specs, settings], traffic)


def _node(node: Node) -> dict[str, Any]:
    hardware = node.hardware
    spec = {
        "type": "node",
        "name": node.id,
        "cpu": format_milli(hardware.cpu_milli),
        "memory": format_size(hardware.memory_mib),
        "labels": {"pool": node.pool, **dict(hardware.labels)},
        "resources": dict(hardware.resources),
    }
    if cards := [device for device in hardware.devices if not device.fault]:
        spec["gpu"] = f"{cards[0].model}:{len(cards)}"
        spec["gpu_memory"] = format_size(min(card.memory_mib for card in cards))
    return spec


def _job_facts(server: Context, job: Workload) -> dict[str, str]:
    """Nobody knows when it will end, so it runs to its time limit or outlasts the scenario."""
    members = server.state.members(job.id)
    left_ns = job.job.max_duration or 2 * DAY
    if members and members[0].ends_ns != NEVER:
        left_ns = max(members[0].ends_ns - server.state.now, 0)
    return {"duration": format_duration(left_ns // SECOND * SECOND)}


def _last_day(server: Context, service: Workload, first_slot: int) -> list[tuple[float, float]]:
    """Requests in hand, with the last point at the same time for every service."""
    recorded = server.forecasts.of(service).peaks.read(first_slot, PER_DAY)
    recorded[-1] = np.fmax(recorded[-1], server.state.demand.requests(service.id))
    slots = np.flatnonzero(~np.isnan(recorded))
    points = [((WARM_UP_NS + int(n) * STEP_NS) / SECOND, float(recorded[n])) for n in slots]
    return [(0, points[0][1]), *points]
