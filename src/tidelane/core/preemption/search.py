"""The one search for victims: which nodes to open for a claim, and who leaves.

It tries things on the real state, and rolls back what it does not keep. Its work is bounded by
counts, so that it costs about the same in any size of fleet.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from tidelane.core.lifecycle.transitions import can_shrink, staying
from tidelane.core.placement.devices import placement_on
from tidelane.core.placement.domains import by_domain
from tidelane.core.placement.feasibility import selector_of, suits
from tidelane.core.placement.search import Placer
from tidelane.core.preemption.claim import Claim
from tidelane.core.preemption.cost import Rung, Victim, preempt, price_of
from tidelane.core.preemption.policy import PreemptionPolicy
from tidelane.core.preemption.victim_index import VictimIndex
from tidelane.core.preemption.victims import Candidate, Plan, candidate, select_victims
from tidelane.core.quota.limits import NO_AMOUNTS, Amounts, Headroom, flavors_of
from tidelane.core.state.cluster_state import ClusterState
from tidelane.core.state.node_info import NodeInfo
from tidelane.core.state.queues import Charge, Flavor
from tidelane.core.state.resources import Placement, booked_shape, fits, host_fits
from tidelane.model.records import Allocation
from tidelane.model.states import Entitlement

PLANS_COMPARED = 7
"""Beyond those that the claim needs. Half as many if quota is short, which doubles their cost."""
MAX_NODES_TRIED = 128
DOMAINS_COMPARED = 6
MAX_NODES_FOR_DOMAINS = 4096
QUOTA_CANDIDATES = 6
Plans = dict[str, Plan]
"""By node."""


class Preemption(NamedTuple):
    placements: list[Placement]
    victims: list[Victim]
    entitlement: Entitlement


class Preemptor:
    def __init__(self, state: ClusterState, placer: Placer) -> None:
        self.state, self.placer, self.index = state, placer, VictimIndex(state)

    def make_room(
        self,
        claim: Claim,
        withheld: Amounts = NO_AMOUNTS,
        policy: Callable[[ClusterState, Claim, Charge], PreemptionPolicy] = PreemptionPolicy,
    ) -> Preemption | None:
        """Preempt until the claim will fit. If that cannot be done, nothing changes."""
        state, spec = self.state, claim.workload.spec
        searches = [
            _Search(self, claim, flavor, policy(state, claim, flavor.charge), withheld)
            for flavor in flavors_of(state, claim.workload, claim.members)
        ]
        searches = [search for search in searches if not search.hopeless]
        if claim.placements:
            return self._cheapest([search.on_given_devices for search in searches])
        for label in dict.fromkeys((spec.prefer_within or spec.within, spec.within)):
            attempts = [partial(s.among, nodes) for s in searches for nodes in s.domains(label)]
            if preemption := self._cheapest(attempts):
                return preemption
        return None

    def _cheapest(self, attempts: Sequence[Callable[[], Preemption | None]]) -> Preemption | None:
        state, mark, priced = self.state, self.state.mark(), []
        for number, attempt in enumerate(attempts):
            if preemption := attempt():
                if len(attempts) == 1 or not preemption.victims:
                    return preemption
                priced.append((price_of(preemption.victims), number))
            state.roll_back(mark)
        return attempts[min(priced)[1]]() if priced else None


class _Search:
    """For one claim on one flavor. Its first member's victims make up the whole gang's quota."""

    def __init__(
        self,
        preemptor: Preemptor,
        claim: Claim,
        flavor: Flavor,
        policy: PreemptionPolicy,
        withheld: Amounts,
    ) -> None:
        self._state, self._placer, self._index = preemptor.state, preemptor.placer, preemptor.index
        self._claim, self._flavor, self._policy = claim, flavor, policy
        self._headroom = partial(Headroom, self._state, claim.workload, True, withheld)
        self._shortfall = self._headroom().shortfall(flavor.charge, claim.members)
        # Nobody is preempted to make up quota that is reserved for another job.
        self.hopeless = any(account in withheld for account in self._shortfall)
        self._for_quota = [] if self.hopeless else self._quota_candidates()

    def domains(self, label: str | None) -> list[list[NodeInfo] | None]:
        """The sets of nodes to choose among: the likeliest domains, or None for the whole fleet."""
        if label is None:
            return [None]
        count, within = self._claim.members, self._claim.workload.spec.within
        ranked = [(info, n) for n, info in enumerate(self._likeliest(MAX_NODES_FOR_DOMAINS))]
        groups = by_domain(ranked, within) if within and within != label else [ranked]
        domains = [d for group in groups for d in by_domain(group, label) if len(d) >= count]
        domains.sort(key=lambda domain: sum(place for _, place in domain[:count]))
        return [[info for info, _ in domain] for domain in domains[:DOMAINS_COMPARED]]

    def among(self, domain: list[NodeInfo] | None) -> Preemption | None:
        state, mark = self._state, self._state.mark()
        chosen = self._open_nodes(domain)
        # A gang that was chosen late may open enough nodes to spare the victims before it.
        disturbed = [name for name, plan in chosen.items() if plan.victims]
        if gangs := [name for name in disturbed[:0:-1] if chosen[name].opens_other_nodes]:
            state.roll_back(mark)
            chosen = self._open_nodes(domain, gangs) or self._open_nodes(domain)
        infos, shape = state.node_infos, self._claim.workload.shape
        placements = [placement_on(infos[name], plan.free, shape) for name, plan in chosen.items()]
        return self._result(placements, list(chosen.values())) if chosen else None

    def _open_nodes(self, domain: list[NodeInfo] | None, first: Sequence[str] = ()) -> Plans:
        """One for each member, or none. Those in `first` go first, and then the cheapest."""
        state, count, mark = self._state, self._claim.members, self._state.mark()
        chosen, shortfall = Plans(), self._shortfall
        plans = self._plans(domain, chosen, 1 if shortfall else count, shortfall)
        while plans and len(chosen) < count:
            names = [name for name in first if name in plans][:1] or plans
            name = min(names, key=lambda name: plans[name].price)
            plan: Plan | None = plans.pop(name)
            if plan and plan.victims and any(each.victims for each in chosen.values()):
                # The victims so far may have been all that their queue had borrowed.
                plan = self._plan(state.node_infos[name], {})
            if plan is None:
                continue
            self._carry_out(plan)
            chosen[name] = plan
            if (missing := count - len(chosen)) and (shortfall or plan.opens_other_nodes):
                plans, shortfall = self._plans(domain, chosen, missing, {}), {}
        if len(chosen) < count:
            state.roll_back(mark)
        return chosen if len(chosen) == count else {}

    def on_given_devices(self) -> Preemption | None:
        claim, shape, chosen = self._claim, booked_shape(self._claim.workload), list[Plan]()
        for place, placement in enumerate(claim.placements):
            info = self._state.node_infos[placement.node]
            if not self._is_of_flavor(info):
                return None
            enough = partial(info.fits_on, shape, placement.devices)
            if claim.resuming:
                enough = partial(info.can_resume, claim.resuming[place])
            select = partial(select_victims, self._policy, info, enough)
            quota = ({}, []) if chosen else (self._shortfall, self._for_quota)
            everyone, devices = info.allocations.values(), set(placement.devices)
            plan = select([a for a in everyone if not devices.isdisjoint(a.devices)], *quota)
            if plan is None and claim.workload.is_service and (shape.cpu_milli or shape.memory_mib):
                plan = select(everyone, *quota)
            if plan is None:
                return None
            self._carry_out(plan)
            chosen.append(plan)
        return self._result(list(claim.placements), chosen)

    def _plans(
        self, domain: list[NodeInfo] | None, taken: Plans, wanted: int, short: Amounts
    ) -> Plans:
        infos = domain or self._likeliest(self._claim.members)
        plans, with_room = Plans(), 0
        compared = PLANS_COMPARED // 2 if short else PLANS_COMPARED
        for info in islice(infos, MAX_NODES_TRIED + 2 * self._claim.members):
            if info.node.id not in taken and (plan := self._plan(info, short)):
                plans[info.node.id] = plan
                with_room += fits(info.planned, info.node.hardware, self._claim.workload.shape)
                if with_room == wanted or len(plans) == wanted + compared:
                    break
        return plans

    def _plan(self, info: NodeInfo, shortfall: Amounts) -> Plan | None:
        shape, hardware = self._claim.workload.shape, info.node.hardware
        among: Iterable[Allocation] = info.allocations.values()
        if host_fits(info.planned, shape):
            among = [allocation for allocation in among if allocation.devices]
        enough = partial(fits, hardware=hardware, shape=shape)
        return select_victims(self._policy, info, enough, among, shortfall, self._for_quota)

    def _likeliest(self, max_free: int) -> Iterator[NodeInfo]:
        """Nodes with room, then those that are being left, then those that could be."""
        state, workload = self._state, self._claim.workload
        shape, seen = workload.shape, set(self._claim.excluded)
        free = (info for info, _ in self._placer.candidates(workload, seen))
        in_transit = state.in_transit.values()
        nodes = chain(
            list(islice(filter(self._is_of_flavor, free), max_free)),
            [info for info in in_transit if fits(info.planned, info.node.hardware, shape)],
            self._index.prospects(shape, selector_of(state, workload), self._policy.considers),
        )
        for info in filter(self._is_of_flavor, nodes):
            if info.node.id not in seen and suits(state, info, workload):
                seen.add(info.node.id)
                yield info

    def _is_of_flavor(self, info: NodeInfo) -> bool:
        return self._flavor.models is None or info.model in self._flavor.models

    def _quota_candidates(self) -> list[Candidate]:
        """Likely cheap victims anywhere in the fleet: enough for the shortfall, and some more."""
        state, policy, missing = self._state, self._policy, dict(self._shortfall)
        if not missing:
            return []
        short = {account.queue for account in missing}
        below = {q.name for q in state.queues.all() if any(p.name in short for p in q.path)}
        found: dict[object, Candidate] = {}
        shrunk = Counter[str]()
        for allocation in self._index.cheapest(lambda c: c.queue in below and policy.considers(c)):
            if not policy.allows(allocation):
                continue
            each = candidate(state, policy.ladder(allocation), missing)
            if each.ladder[0].rung is Rung.SHRINK:
                size = len(staying(state, allocation)) - shrunk[allocation.workload]
                if not can_shrink(state, allocation, size):
                    continue  # Beyond its extras, a job loses its whole gang or nothing.
                shrunk[allocation.workload] += 1
            if each.frees and found.setdefault(each.gang, each) is each:
                for account, amount in each.frees:
                    missing[account] -= amount
            if len(found) >= QUOTA_CANDIDATES and max(missing.values()) <= 0:
                break
        self.hopeless = max(missing.values()) > 0
        return list(found.values())

    def _carry_out(self, plan: Plan) -> None:
        by_ns = self._state.now + self._policy.deadline_ns
        for victim in plan.victims:
            preempt(self._state, victim, self._claim.workload, by_ns)

    def _result(self, placements: list[Placement], plans: list[Plan]) -> Preemption | None:
        """A flavor only estimates the charge, so the chosen devices have the last word."""
        headroom, shape = self._headroom(), self._claim.workload.shape
        for node, indexes in placements:
            devices = [self._state.nodes[node].hardware.devices[index] for index in indexes]
            milli = sum(shape.share_of(device.memory_mib)[0] for device in devices)
            if not headroom.take(devices[0].model if devices else "", milli):
                return None
        victims = [victim for plan in plans for victim in plan.victims]
        return Preemption(placements, victims, max(plan.entitlement for plan in plans))
