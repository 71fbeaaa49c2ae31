"""The front page's figures."""

import time
from collections import Counter

from tidelane.core.queries import ClusterState, ready_replicas, replicas_now
from tidelane.model.overview import Overview, ServiceGlance, Tide
from tidelane.model.records import Workload
from tidelane.server.monitoring.counters import TrafficCounters
from tidelane.server.monitoring.history import Window
from tidelane.server.monitoring.monitor import Monitor

MAX_SERVICES = 20


def overview_of(monitor: Monitor, state: ClusterState) -> Overview:
    nodes: Counter[str] = Counter()
    for (_, condition), count in monitor.sample.nodes.items():
        nodes[condition] += count
    services = [state.workloads[id_] for id_ in state.services]
    services.sort(key=lambda service: (-replicas_now(state, service), service.name))
    return Overview(
        time=time.time(),
        emulated=monitor.sample.emulated,
        gpus=monitor.sample.use,
        nodes=dict(nodes),
        workloads={
            name.value: len(ids) for name, ids in monitor.workload_index.by_state.items() if ids
        },
        services=[_service(monitor, state, service) for service in services[:MAX_SERVICES]],
        handovers=list(reversed(monitor.counters.latest.values())),
    )


def tide_of(monitor: Monitor, state: ClusterState, currency: str, window: Window | None) -> Tide:
    now_s = time.time()
    window = window or monitor.history.fitting_window(now_s)
    ahead = monitor.outlook.ahead(state, time.time_ns())
    return monitor.history.tide(window, now_s, currency, ahead)


def _service(monitor: Monitor, state: ClusterState, service: Workload) -> ServiceGlance:
    traffic = monitor.counters.traffic.get(service.id) or TrafficCounters()
    latencies_us = sorted(traffic.latest_us)
    return ServiceGlance(
        id=service.id,
        name=service.name,
        owner=service.owner,
        ready=len(ready_replicas(state, service.id)),
        demand=replicas_now(state, service),
        requests_per_second=traffic.per_second,
        latency_p99_ms=latencies_us[len(latencies_us) * 99 // 100] / 1000 if latencies_us else None,
    )
