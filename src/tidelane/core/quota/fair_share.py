"""Dominant-resource fair share, over what a queue holds and what it has held."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import Queue
from tidelane.model.records import Usage
from tidelane.model.units import MINUTE, WHOLE_GPU

SAVE_EVERY_NS = 10 * MINUTE


def share_of(state: ClusterState, queue: Queue) -> float:
    """The larger it is, the later the queue's turn among its siblings."""
    capacity, past = state.capacity, queue.age(state.now)
    guaranteed = sum(account.guarantee for account in queue.accounts)
    gpu_milli = max(queue.gpus.planned - guaranteed, 0) + max(past.gpu_milli - guaranteed, 0)
    dominant = max(
        gpu_milli / max(capacity.gpus.total() * WHOLE_GPU, 1),
        (queue.cpu_milli + past.cpu_milli) / max(capacity.cpu_milli, 1),
        (queue.memory_mib + past.memory_mib) / max(capacity.memory_mib, 1),
    )
    return dominant / queue.spec.weight


def save_usage(state: ClusterState) -> None:
    """Journal past use now and then, so that a restart does not wipe the slate."""
    queues, saved = state.queues.all(), state.table(Usage)
    if len(queues) > 1:
        for queue in queues:
            last = saved.get(queue.name)
            if last is None or state.now >= last.at_ns + SAVE_EVERY_NS:
                state.put(queue.age(state.now))
