"""The cheapest victims that open one node and make up a shortfall of quota, chosen together."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tidelane.core.preemption.cost import FREE, STILL_HELD, Price, Rung, Victim, price_of
from tidelane.core.preemption.policy import PreemptionPolicy
from tidelane.core.quota.limits import NO_AMOUNTS, Amounts
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.queues import Debit
from tidelane.core.state.resources import Free, book
from tidelane.model.records import Allocation
from tidelane.model.states import STAGE_RESOURCES, Entitlement


class Plan(NamedTuple):
    price: Price
    victims: list[Victim]
    entitlement: Entitlement
    free: Free
    """What will be free on the node once they have left."""

    @property
    def opens_other_nodes(self) -> bool:
        return any(victim.members > 1 for victim in self.victims)


class Candidate(NamedTuple):
    ladder: list[Victim]
    frees: list[Debit]
    """Of the quota that is short."""
    gang: tuple[str, int | None] = ("", None)
    """The same for candidates that give way together."""


def candidate(state: ClusterState, ladder: list[Victim], shortfall: Amounts) -> Candidate:
    if not shortfall:
        return Candidate(ladder, [])
    allocation, workload = ladder[0].allocation, state.workloads[ladder[0].allocation.workload]
    # An elastic job's extras are candidates of their own, and must not be counted twice.
    members = min(ladder[0].members, workload.spec.nodes.min)
    counts = STAGE_RESOURCES[allocation.stage].planned.compute
    debits = state.queues.charge_of(allocation).limited if counts else ()
    frees = [Debit(account, each * members) for account, each in debits if account in shortfall]
    alone = workload.is_service or ladder[0].rung is Rung.SHRINK
    return Candidate(ladder, frees, (workload.id, allocation.rank if alone else None))


def select_victims(
    policy: PreemptionPolicy,
    info: NodeInfo,
    enough: Callable[[Free], bool],
    among: Iterable[Allocation],
    shortfall: Amounts = NO_AMOUNTS,
    elsewhere: Sequence[Candidate] = (),
) -> Plan | None:
    """Take every candidate, and then spare whom we can, costliest first.

    Those `among` the node's allocations free both room and quota, those `elsewhere` only quota.
    """
    state, hardware, emptied = policy.state, info.node.hardware, info.planned
    if not shortfall and enough(emptied):
        return Plan(FREE, [], Entitlement.NONE, emptied)
    here = {allocation.id: allocation for allocation in among if policy.allows(allocation)}
    for allocation in here.values():
        emptied = book(emptied, hardware, allocation, STAGE_RESOURCES[allocation.stage].planned, -1)
    if not enough(emptied):
        return None
    candidates = [candidate(state, policy.ladder(a), shortfall) for a in here.values()]
    spare_quota = {account: -amount for account, amount in shortfall.items()}
    if shortfall:
        candidates = list({each.gang: each for each in (*elsewhere, *candidates)}.values())
        for account, amount in (debit for each in candidates for debit in each.frees):
            spare_quota[account] += amount
        if min(spare_quota.values()) < 0:
            return None

    def sparing(order: list[Candidate]) -> Plan | None:
        free, spare, victims = emptied, dict(spare_quota), []
        for ladder, frees, _ in order:
            allocation = ladder[0].allocation
            is_here, stays = allocation.id in here, STAGE_RESOURCES[allocation.stage].planned
            if all(spare[account] >= amount for account, amount in frees):
                with_it = book(free, hardware, allocation, stays) if is_here else free
                if with_it is free or enough(with_it):
                    free = with_it
                    for account, amount in frees:
                        spare[account] -= amount
                    continue
            for victim in ladder:
                held = STILL_HELD[victim.rung]
                left = book(free, hardware, allocation, held) if is_here else free
                if left is free or enough(left):
                    free = left
                    victims.append(victim)
                    break
        entitlement = policy.entitlement_for(victims)
        return None if entitlement is None else Plan(price_of(victims), victims, entitlement, free)

    # Costliest in all and costliest per GPU each miss cases that the other finds.
    in_all = sorted(candidates, key=lambda each: price_of(each.ladder[:1]), reverse=True)
    per_gpu = sorted(in_all, key=_price_per_gpu, reverse=True)
    orders = [in_all] if per_gpu == in_all else [in_all, per_gpu]
    if plans := list(filter(None, map(sparing, orders))):
        return min(plans, key=lambda plan: plan.price)
    # Both took more than the policy allows. Fewer and larger victims may do.
    return sparing(sorted(in_all, key=lambda each: each.ladder[0].gpus))


def _price_per_gpu(each: Candidate) -> Price:
    victim = each.ladder[0]
    gpus = victim.gpus if each.frees else len(victim.allocation.devices)
    return Price(victim.priority, victim.cost_ns // (gpus or 1))
