"""All that the server, the simulator and the pools may ask of the core. Asking changes nothing.

Beside these, they read the records themselves: `state.nodes`, `state.workloads` and so on.
"""

from typing import NamedTuple

from tidelane.core.admission.declarations import overlay
from tidelane.core.engine import Engine
from tidelane.core.explain.pools import pool_views
from tidelane.core.explain.power import draws
from tidelane.core.explain.queues import queue_views
from tidelane.core.explain.status import ready_replicas, status_of
from tidelane.core.explain.why import explain, explain_array
from tidelane.core.services.targets import can_sleep, replicas_ahead, replicas_in_all, replicas_now
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.pools import Pool, declared_pool, expected
from tidelane.core.state.resources import grant_mib
from tidelane.model.records import Workload

__all__ = [
    "ClusterState", "NodeInfo", "Pool", "Scaling", "can_sleep", "declared_pool", "draws",
    "expected", "explain", "explain_array", "grant_mib", "overlay", "pool_views", "queue_views",
    "queues_below", "ready_replicas", "replicas_now", "replicas_wanted", "scaling_of", "status_of",
]  # fmt: skip


class Scaling(NamedTuple):
    """A service's replicas as the autoscaler sees them."""

    awake: int
    asleep: int
    wanted_in_all: int
    wake_ns: int
    """How long a sleeping replica has lately taken to be ready."""
    start_ns: int
    """The same for a new one."""


def scaling_of(engine: Engine, service: Workload) -> Scaling:
    index, total = engine.state.replica_indexes[service.id], replicas_in_all(engine.state, service)
    awake = index.awake.count
    return Scaling(awake, index.size - awake, total, index.wake_ns, index.start_ns)


def replicas_wanted(engine: Engine, service: Workload, lead_ns: int = 0) -> int:
    """How many it wants awake now or, with a lead time, room for by then."""
    return replicas_ahead(engine.state, service, lead_ns)


def queues_below(state: ClusterState, name: str) -> set[str]:
    """A queue and all its descendants."""
    return {q.name for q in state.queues.all() if any(above.name == name for above in q.path)}
