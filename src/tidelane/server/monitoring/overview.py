"""The front page's figures."""

import time
from collections import Counter

from tidelane.core.queries import ClusterState, ready_replicas, replicas_now
from tidelane.model.overview import Overview, ServiceGlance, Tide
from tidelane.model.records import Workload
from tidelane.server.billing import Billing
from tidelane.server.context import Context
from tidelane.server.monitoring.counters import Traffic
from tidelane.server.monitoring.history import Window
from tidelane.server.monitoring.monitor import Monitor

MAX_SERVICES = 20


def overview_of(watch: Monitor, state: ClusterState) -> Overview:
    nodes: Counter[str] = Counter()
    for (_, condition), count in watch.sample.nodes.items():
        nodes[condition] += count
    services = [state.workloads[id_] for id_ in state.services]
    services.sort(key=lambda service: (-replicas_now(state, service), service.name))
    return Overview(
        time=time.time(),
        emulated=watch.sample.emulated,
        gpus=watch.sample.use,
        nodes=dict(nodes),
        workloads={
            name.value: len(ids) for name, ids in watch.workload_index.by_state.items() if ids
        },
        services=[_service(watch, state, service) for service in services[:MAX_SERVICES]],
        handovers=list(reversed(watch.counters.latest.values())),
    )


def tide_of(server: Context, window: Window | None) -> Tide:
    watch, now_s = server.part(Monitor), time.time()
    window = window or watch.history.fitting_window(now_s)
    ahead = watch.outlook.ahead(server.state, time.time_ns())
    return watch.history.tide(window, now_s, server.part(Billing).currency, ahead)


def _service(watch: Monitor, state: ClusterState, service: Workload) -> ServiceGlance:
    traffic = watch.counters.traffic.get(service.id) or Traffic()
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
