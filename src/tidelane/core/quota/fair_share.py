"""Dominant-resource fair share, over what a queue holds and what it has held."""

from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import Queue
from tidelane.model.records import Usage
from tidelane.model.units import MINUTE, WHOLE_GPU

SAVE_EVERY_NS = 10 * MINUTE


def share_of(state: ClusterState, queue: Queue) -> float:
    """The larger it is, the later the queue's turn among its siblings."""
    capacity, past, cpu, memory = (
        state.capacity,
        queue.usage_until(state.now),
        queue.cpu,
        queue.memory,
    )
    gpus = guaranteed_gpus(state, queue) if state.queues.have_guarantees else 0
    dominant = max(
        _part(queue.gpus.planned, past.gpu_milli, gpus, capacity.gpu_count * WHOLE_GPU),
        _part(cpu.planned, past.cpu_milli, cpu.guarantee, capacity.cpu_milli),
        _part(memory.planned, past.memory_mib * 1000, memory.guarantee, capacity.memory_mib * 1000),
    )
    return dominant / queue.spec.weight


def guaranteed_gpus(state: ClusterState, queue: Queue) -> int:
    """In milli-GPUs, over all models."""
    return sum(a.guarantee for a in queue.accounts if state.capacity.counts_gpus(a.resource))


def save_usage(state: ClusterState) -> None:
    """Journal past use now and then, so that a restart does not wipe the slate."""
    queues, saved = state.queues.all(), state.table(Usage)
    if len(queues) > 1:
        for queue in queues:
            last = saved.get(queue.name)
            if last is None or state.now >= last.at_ns + SAVE_EVERY_NS:
                state.put(queue.usage_until(state.now))


def _part(held: int, past: float, guarantee: int, total: int) -> float:
    """Only use above the guarantee counts."""
    if guarantee:
        held, past = max(held - guarantee, 0), max(past - guarantee, 0)
    return (held + past) / (total or 1)
