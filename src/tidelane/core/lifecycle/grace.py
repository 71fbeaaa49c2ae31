"""How long work may take to stop. Others wait for its GPUs, so its spec does not decide alone."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.model.records import Workload
from tidelane.model.specs.queue import DEFAULT_MAX_GRACE_NS
from tidelane.model.units import MINUTE, NEVER

MAX_DRAIN_NS = 15 * MINUTE
"""A queue's `max_grace` can raise this but not lower it, or a rollout would cut requests off."""


def grace_ns(state: ClusterState, workload: Workload) -> int:
    """From SIGTERM to SIGKILL."""
    return min(workload.spec.grace, max_grace_ns(state, workload.spec.queue, workload.by_admin))


def time_to_stop_ns(state: ClusterState, workload: Workload) -> int:
    """From the order to SIGKILL. A replica first finishes its requests."""
    max_drain_ns = max(max_grace_ns(state, workload.spec.queue, workload.by_admin), MAX_DRAIN_NS)
    return min(_drain_ns(workload), max_drain_ns) + grace_ns(state, workload)


def kill_after_ns(state: ClusterState, workload: Workload) -> int | None:
    """The same, or None if that is all that its spec asks for."""
    allowed_ns = time_to_stop_ns(state, workload)
    return allowed_ns if allowed_ns < _drain_ns(workload) + workload.spec.grace else None


def _drain_ns(workload: Workload) -> int:
    return workload.service.drain_timeout if workload.is_service else 0


def max_grace_ns(state: ClusterState, queue_name: str, by_admin: bool) -> int:
    for queue in reversed(state.queues[queue_name].path):
        if queue.spec.max_grace is not None:
            return queue.spec.max_grace
    return NEVER if by_admin else DEFAULT_MAX_GRACE_NS
