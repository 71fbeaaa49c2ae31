"""What a queue has borrowed beyond its guarantee, and what it is owed within it."""

from math import inf

from tidelane.core.quota.limits import NO_AMOUNTS, Amounts
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import Charge, Queue
from tidelane.model.records import Workload
from tidelane.model.states import Entitlement


def branches(a: Queue, b: Queue) -> tuple[list[Queue], list[Queue]]:
    """The paths of two queues below the point where they part."""
    shared = sum(x is y for x, y in zip(a.path, b.path, strict=False))
    # Work in a parent queue itself stands beside its children like a child without a guarantee.
    return a.path[shared:], b.path[shared:]


def borrowed(queue: Queue, charge: Charge, online: bool, taken: Amounts = NO_AMOUNTS) -> float:
    """How far the queue is above its guarantee, counted in members with this charge.

    It is negative within the guarantee, and infinite without one. Any guarantee that covers a GPU
    will do, by model or in all, while work without GPUs has to be within each that it uses.

    Online work contends as if there were no offline work, which it can preempt at will. Otherwise
    a team's training would cost its service the guarantee.
    """
    excesses = [
        ((a.online if online else a.planned) - taken.get(a, 0) - a.guarantee) / amount
        for a, amount in charge.guaranteed.get(queue.name, ())
    ]
    return (min if charge.has_gpus else max)(excesses, default=inf)


def is_owed(queue: Queue, charge: Charge, members: int, online: bool) -> bool:
    return borrowed(queue, charge, online) + members <= 0


def entitlement_of(queue: Queue, charge: Charge, members: int, online: bool) -> Entitlement:
    if not charge.guaranteed:
        return Entitlement.NONE
    if is_owed(queue, charge, members, online):
        return Entitlement.OWN
    inherited = any(is_owed(above, charge, members, online) for above in queue.path[:-1])
    return Entitlement.INHERITED if inherited else Entitlement.NONE


def entitlement_now(state: ClusterState, job: Workload, members: int = 0) -> Entitlement:
    """On the flavor that is best for it."""
    spec, queue = job.spec, state.queues[job.spec.queue]
    terms = members or spec.nodes.min, spec.tier == "online"
    flavors = state.queues.flavors(spec.queue, job.shape)
    return max(entitlement_of(queue, flavor.charge, *terms) for flavor in flavors)
