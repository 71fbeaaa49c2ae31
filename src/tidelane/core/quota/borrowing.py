"""What a queue has borrowed beyond its guarantee, and what it is owed within it."""

from collections.abc import Container
from math import inf

from tidelane.core.quota.limits import NO_AMOUNTS, Amounts
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.queues import Charge, Debit, Queue, host_amounts
from tidelane.core.state.resources import accepts, counts_as
from tidelane.model.records import Allocation, Workload
from tidelane.model.shape import Shape
from tidelane.model.specs.queue import ANY_MODEL
from tidelane.model.states import Entitlement
from tidelane.model.units import WHOLE_GPU

_ONE_GPU = Shape(gpus=1)


def branches(a: Queue, b: Queue) -> tuple[list[Queue], list[Queue]]:
    """The paths of two queues below the point where they part."""
    shared = sum(x is y for x, y in zip(a.path, b.path, strict=False))
    # Work in a parent queue itself stands beside its children like a child without a guarantee.
    return a.path[shared:], b.path[shared:]


def borrowed(
    queue: Queue,
    charge: Charge,
    online: bool,
    taken: Amounts = NO_AMOUNTS,
    short: Container[str] = (),
) -> float:
    """How far the queue is above its guarantee, counted in members with this charge.

    It is negative within the guarantee, and infinite without one. Any guarantee that covers a GPU
    will do, by model or in all, while work without GPUs has to be within each that it uses. Work
    with GPUs also borrows if its queue is above its guarantee of a host resource that is `short`.

    Online work contends as if there were no offline work, which it can preempt at will. Otherwise
    a team's training would cost its service the guarantee.
    """

    def excess(debit: Debit) -> float:
        a, amount = debit
        return ((a.online if online else a.planned) - taken.get(a, 0) - a.guarantee) / amount

    excesses = map(excess, charge.guaranteed.get(queue.name, ()))
    own = (min if charge.has_gpus else max)(excesses, default=inf)
    of_host = (d for d in charge.beside_gpus if d.account in queue.accounts)
    return max([own, *(excess(debit) for debit in of_host if debit.account.resource in short)])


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


class Guarantees:
    """How the guarantees stand between a workload that asks for more, and the other queues."""

    def __init__(
        self, state: ClusterState, workload: Workload, charge: Charge, members: int, reclaims: bool
    ) -> None:
        self._state, self._queue = state, state.queues[workload.spec.queue]
        self._online = workload.spec.tier == "online"
        terms, path = (charge, members, self._online), self._queue.path if reclaims else ()
        self._owed_to = {queue for queue in path if charge.guaranteed and is_owed(queue, *terms)}
        self.entitlement = entitlement_of(self._queue, *terms) if reclaims else Entitlement.NONE
        self._owed_of_host = {
            account.resource: amount
            for account, amount in charge.beside_gpus
            if self._owed_to and account.planned + amount * members <= account.guarantee
        }
        self._borrows_gpus: dict[str, bool] = {}

    def is_owed_by(self, other: str) -> bool:
        """Whether its side stays within its guarantee, where its path parts from the other's."""
        mine = branches(self._queue, self._state.queues[other])[0] if self._owed_to else []
        return bool(mine) and mine[0] in self._owed_to

    def spare(self, allocation: Allocation, taken: Amounts) -> float:
        """How many members like this one its queue can lose before it is down to its guarantee."""
        state, other = self._state, self._state.workloads[allocation.workload].spec.queue
        short = []
        if self._owed_of_host and self.is_owed_by(other):
            free = host_amounts(state.node_infos[allocation.node].planned)
            short = [key for key, amount in self._owed_of_host.items() if amount > free.get(key, 0)]
        terms = state.queues.charge_of(allocation), self._online, taken, short
        _, theirs = branches(self._queue, state.queues[other])
        return min((borrowed(queue, *terms) for queue in theirs), default=inf)

    def may_spare(self, other: str, with_gpus: bool) -> bool:
        """Whether `spare` can be above zero for any such allocation of that queue."""
        if self._owed_of_host or not with_gpus:
            return True
        if other not in self._borrows_gpus:
            queue = self._state.queues[other]
            _, theirs = branches(self._queue, queue)
            self._borrows_gpus[other] = any(
                all(borrowed(above, charge, self._online) > 0 for above in theirs)
                for charge in (queue.charge(_ONE_GPU, m, 1) for m in self._state.capacity.card_mib)
            )
        return self._borrows_gpus[other]


def is_crowded_out(state: ClusterState, job: Workload) -> bool:
    """Whether busy queues, within their guarantees, leave a borrower fewer GPUs than it needs.

    Their jobs go ahead of it and refill what comes free, so keeping nodes for it would be in vain.
    """
    if not (state.queues.have_guarantees and job.shape.gpus) or entitlement_now(state, job):
        return False
    capacity, own = state.capacity, state.queues[job.spec.queue]
    models = [model for model in capacity.card_mib if accepts(job.shape.models, model)]
    usable = sum(capacity.gpus[model] for model in models) * WHOLE_GPU
    elsewhere = capacity.gpu_count * WHOLE_GPU - usable

    def kept(queue: Queue) -> int:
        held = {a.resource: min(a.planned, a.guarantee) for a in queue.accounts}
        by_model = sum(n for key, n in held.items() if any(counts_as(key, m) for m in models))
        return max(held[ANY_MODEL] - elsewhere, by_model)

    busy = {key.queue for key in state.pending.classes}
    rivals = {queue for name in busy for queue in branches(own, state.queues[name])[1][:1]}
    return job.gang_milli > usable - sum(map(kept, rivals))
