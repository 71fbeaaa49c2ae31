"""All that the server, the simulator and the pools may ask of the core. Asking changes nothing.

Beside these, they read the records themselves: `state.nodes`, `state.workloads` and so on.
"""

from typing import NamedTuple

from tidelane.core.engine import Engine
from tidelane.core.explain.activity import Activity, GpuStatus, gpu_statuses, is_paused_by_requests
from tidelane.core.explain.advance_reservations import reservation_views
from tidelane.core.explain.data import dataset_views
from tidelane.core.explain.drains import drain_plan
from tidelane.core.explain.pools import pool_views
from tidelane.core.explain.power import draws
from tidelane.core.explain.queues import queue_views
from tidelane.core.explain.rollouts import revision_views, rollout_view
from tidelane.core.explain.status import ready_replicas, state_of, status_of
from tidelane.core.explain.why import explain, explain_array, representative
from tidelane.core.lifecycle.arrays import unmade_job
from tidelane.core.lifecycle.edits import has_started, spec_as_submitted
from tidelane.core.lifecycle.grace import grace_ns
from tidelane.core.lifecycle.submission import is_active, newest_named
from tidelane.core.placement.lending import barred_nodes
from tidelane.core.provisioning.offers import expected, kinds_on_offer
from tidelane.core.services.replica_index import ReplicaIndex
from tidelane.core.services.revisions import previous_version, restored_spec, revisions_of
from tidelane.core.services.rollouts import traffic_weights
from tidelane.core.services.targets import Target, can_sleep, replicas_now
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.data import transfer_from
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.node_specs import overlay
from tidelane.core.state.pending import Cause
from tidelane.core.state.pools import Pool, declared_pool
from tidelane.core.state.resources import SMALL_JOBS, all_free, fits, grant_mib
from tidelane.model.records import Workload

__all__ = [
    "SMALL_JOBS",
    "Activity",
    "Cause",
    "ClusterState",
    "GpuStatus",
    "NodeInfo",
    "Pool",
    "Scaling",
    "all_free",
    "barred_nodes",
    "can_sleep",
    "dataset_views",
    "declared_pool",
    "drain_plan",
    "draws",
    "expected",
    "explain",
    "explain_array",
    "fits",
    "gpu_statuses",
    "grace_ns",
    "grant_mib",
    "has_started",
    "is_active",
    "is_paused_by_requests",
    "kinds_on_offer",
    "newest_named",
    "overlay",
    "pool_views",
    "previous_version",
    "queue_views",
    "queues_below",
    "ready_replicas",
    "replicas_now",
    "replicas_wanted",
    "representative",
    "reservation_views",
    "restored_spec",
    "revision_views",
    "revisions_of",
    "rollout_view",
    "scaling_of",
    "spec_as_submitted",
    "state_of",
    "status_of",
    "traffic_weights",
    "transfer_from",
    "unmade_job",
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
    target = _target_of(engine, service)
    index, awake = target.index, target.index.awake.count
    return Scaling(awake, index.size - awake, target.total, index.wake_ns, index.start_ns)


def replicas_wanted(engine: Engine, service: Workload, lead_ns: int = 0) -> int:
    """How many it wants awake now or, with a lead time, room for by then."""
    return _target_of(engine, service).ahead(engine.state.now, service.service, lead_ns)


def queues_below(state: ClusterState, name: str) -> set[str]:
    """A queue and all its descendants."""
    return {q.name for q in state.queues.all() if any(above.name == name for above in q.path)}


def _target_of(engine: Engine, service: Workload) -> Target:
    """A service has none between a restart and the first step, or once it has ended."""
    return engine.services.targets.get(service.id) or Target(service.id, ReplicaIndex())
